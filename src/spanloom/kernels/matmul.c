/* Products of matrices on all threads. An element's sum has one order, whatever the threads and the other rows. */
#include "tiles.h"

#define DEEP 512          /* of a block of the right factor, which stays in the second-level cache */
#define BROAD (LANES * 16) /* its columns */
#define STRIP 48          /* rows of a transposed left factor that are copied together */

static void block(num rows, num columns, num depth, Matrix a, Matrix b, float *c, num c_row, int adds) {
  float *panels = scratch(DEEP * (BROAD + STRIP)), *strip = panels + DEEP * BROAD;
  for (num k = 0, step = parts(depth, parts(depth, DEEP)); k < depth; k += step) {
    num deep = least(step, depth - k);
    to_panels(deep, columns, (Matrix){b.at + k * b.row, b.row, b.column}, panels);
    if (a.column == 1) {
      multiply(rows, columns, deep, (Matrix){a.at + k, a.row, 1}, panels, deep, c, c_row, adds || k);
      continue;
    }
    for (num i = 0; i < rows; i += STRIP) {
      num tall = least(STRIP, rows - i);
      for (num own = 0; own < deep; own++)
        for (num j = 0; j < tall; j += LANES) {
          __builtin_prefetch(a.at + (k + own + 16) * a.column + i + j);
          *(vec *)(strip + own * STRIP + j) = load(a.at + (k + own) * a.column + i + j, tall - j);
        }
      multiply(tall, columns, deep, (Matrix){strip, 1, STRIP}, panels, deep, c + i * c_row, c_row, adds || k);
    }
  }
}

/* c [rows, columns] = a b, or += it. Of each factor, one stride is 1. */
void product(num threads, num rows, num columns, num depth, const float *a, num a_row, num a_column, const float *b,
             num b_row, num b_column, float *c, num adds) {
  num across = parts(columns, BROAD), down = 1;
  while (across * down % threads && across * down < 8 * threads && rows > down * STRIP) down++;
  num tall = parts(parts(rows, down), STRIP) * STRIP, broad = parts(parts(columns, across), PANEL) * PANEL;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic) if (rows * columns * depth > 64 * WORTH_THREADS)
  for (num i = 0; i < rows; i += tall)
    for (num j = 0; j < columns; j += broad)
      block(least(tall, rows - i), least(broad, columns - j), depth, (Matrix){a + i * a_row, a_row, a_column},
            (Matrix){b + j * b_column, b_row, b_column}, c + i * columns + j, columns, adds);
}

/* Each of `b` [count, depth, columns] as panels, for `packed_product`. */
void pack(num threads, num count, num depth, num columns, const float *b, num b_step, num b_row, num b_column,
          float *panels) {
#pragma omp parallel for num_threads(threads) collapse(2)
  for (num n = 0; n < count; n++)
    for (num j = 0; j < columns; j += PANEL)
      to_panels(depth, least(PANEL, columns - j), (Matrix){b + n * b_step + j * b_column, b_row, b_column},
                panels + n * panel_size(depth, columns) + j * depth);
}

/* c [rows, count, columns] = a [rows, count, depth] times each packed matrix, or += it. It suits few rows: a panel is
   read from memory once, while the one before it is in use. */
void packed_product(num threads, num rows, num count, num columns, num depth, const float *a, const float *panels,
                    float *c, num adds) {
#pragma omp parallel for num_threads(threads) collapse(2) if (count * columns * depth > WORTH_THREADS)
  for (num n = 0; n < count; n++)
    for (num j = 0; j < columns; j += PANEL) {
      const float *panel = panels + n * panel_size(depth, columns) + j * depth;
      for (num i = 0; i < rows; i += TALL)
        tile(rows - i, columns - j, depth, (Matrix){a + (i * count + n) * depth, count * depth, 1}, panel, PANEL,
             c + (i * count + n) * columns + j, count * columns, adds,
             panel + depth * (PANEL + least(i / TALL, PANEL / 16 - 1) * 16));
    }
}
