/* Shares numbered tasks among threads. Each works through a range of its own, so that consecutive tasks can reuse what
   is in its cache. Then it helps the others, since cores differ in speed when a machine is shared. */
#pragma once
#include <omp.h>

#include "vectors.h"

typedef struct {
  _Alignas(64) i64 taken; /* of one thread's range */
} TaskCounter;

#define NEW_TASK_COUNTERS(name) \
  TaskCounter name[threads];    \
  __builtin_memset(name, 0, sizeof name)

/* Return a task below `tasks` that no thread has taken yet, or -1. */
INLINE i64 next_task(TaskCounter *counters, i64 threads, i64 tasks) {
  for (i64 n = 0; n < threads; n++) {
    i64 owner = (omp_get_thread_num() + n) % threads;
    i64 task = tasks * owner / threads + __atomic_fetch_add(&counters[owner].taken, 1, __ATOMIC_RELAXED);
    if (task < tasks * (owner + 1) / threads) return task;
  }
  return -1;
}
