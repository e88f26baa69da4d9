/* Attention within each example of a ragged batch. Weights are computed for one block of queries at a time and never
   saved: the backward pass recomputes them from each query's softmax statistics. A block reads only the keys that its
   queries see, from `first_key` on, which is rounded down to the start of a panel. */
#pragma once
#include "tiles.h"

#define QUERY_BLOCK 96

/* The arguments of both passes.
     window              how far a query sees to either side, or -1 for no limit
     seed, threshold     dropout's, as in `dropout_mask`
     q_starts, k_starts  [examples + 1], the first token of each example
     q, k, v             [tokens, heads, dim]
     bias                null, or [heads, 2 * max_keys - 1], indexed by key position - query position + max_keys - 1
     stats               [query tokens, heads, 2], the softmax's largest logit and 1 / its denominator */
#define ATTENTION_ARGUMENTS                                                                                        \
  i64 threads, i64 examples, i64 q_tokens, i64 k_tokens, i64 heads, i64 dim, i64 max_keys, i64 causal, i64 window, \
      i64 seed, i64 threshold, const i64 *q_starts, const i64 *k_starts, const float *q, const float *k,           \
      const float *v, const float *bias, float *stats

/* Return whether the examples cover all tokens in order, and each fits the buffers and the bias. */
static int are_starts_valid(i64 examples, i64 q_tokens, i64 k_tokens, i64 max_keys, int is_self_attention,
                            const i64 *q_starts, const i64 *k_starts, const float *bias) {
  for (i64 e = 0; e < examples; e++) {
    i64 q_length = q_starts[e + 1] - q_starts[e], k_length = k_starts[e + 1] - k_starts[e];
    if (q_length < 0 || k_length < 0 || k_length > max_keys) return 0;
    if ((is_self_attention && q_length != k_length) || (bias && q_length > max_keys)) return 0;
  }
  return !q_starts[0] && !k_starts[0] && q_starts[examples] == q_tokens && k_starts[examples] == k_tokens;
}

/* Return the first key that query i sees. */
INLINE i64 keys_start(i64 i, i64 window) { return window >= 0 && i > window ? i - window : 0; }

/* Return the index after the last key that query i sees. */
INLINE i64 keys_end(i64 i, i64 k_length, i64 causal, i64 window) {
  if (causal) return i + 1;
  return window >= 0 ? i + min(k_length - i - 1, window) + 1 : k_length;
}

/* Give the first `count` logits of a row the weight zero. */
INLINE void mask_first(float *logits, i64 count) {
  for (i64 j = 0; j < count; j += LANES) store(logits + j, count - j, full(-INFINITY));
}

/* Write dropout(softmax(q @ k.T + bias)) @ v to `out`, which is shaped like q, and fill `stats`. */
int attention_forward(ATTENTION_ARGUMENTS, float *out) {
  if (!are_starts_valid(examples, q_tokens, k_tokens, max_keys, causal || window >= 0, q_starts, k_starts, bias))
    return BAD_INDEX;
  i64 stride = heads * dim;                       /* between tokens */
  i64 pitch = (ceil_div(max_keys, LANES) | 1) * LANES; /* between rows of weights */
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status) collapse(2) schedule(dynamic)
  for (i64 e = 0; e < examples; e++)
    for (i64 h = 0; h < heads; h++) {
      i64 q_length = q_starts[e + 1] - q_starts[e], k_length = k_starts[e + 1] - k_starts[e];
      i64 k_offset = k_starts[e] * stride + h * dim;
      i64 transposed_size = packed_size(dim, max_keys);
      float *k_transposed = scratch(transposed_size + packed_size(max_keys, dim) + QUERY_BLOCK * pitch);
      if (!k_transposed) {
        status = NO_MEMORY;
        continue;
      }
      float *v_packed = k_transposed + transposed_size;
      float *weights = v_packed + packed_size(max_keys, dim);
      pack_panels(dim, k_length, (Matrix){k + k_offset, 1, stride}, k_transposed);
      pack_panels(k_length, dim, (Matrix){v + k_offset, stride, 1}, v_packed);
      for (i64 first = 0; first < q_length; first += QUERY_BLOCK) {
        i64 queries = min(QUERY_BLOCK, q_length - first);
        i64 first_key = keys_start(first, window) / PANEL * PANEL;
        i64 keys = keys_end(first + queries - 1, k_length, causal, window) - first_key;
        i64 q_offset = (q_starts[e] + first) * stride + h * dim;
        matmul_panels(queries, keys, dim, (Matrix){q + q_offset, stride, 1}, k_transposed + first_key * dim, dim,
                      weights, pitch, 0);
        for (i64 i = first; i < first + queries; i++) {
          i64 visible = keys_end(i, k_length, causal, window) - first_key;
          i64 query = (q_starts[e] + i) * heads + h;
          i64 mask_index = query * max_keys + first_key;
          float *row = weights + (i - first) * pitch;
          mask_first(row, keys_start(i, window) - first_key);
          for (i64 j = 0; bias && j < visible; j += LANES)
            *(vec *)(row + j) += load(bias + h * (2 * max_keys - 1) + max_keys - 1 - i + first_key + j, visible - j);
          float scale = stats[2 * query + 1] = 1 / unnormalized_softmax(row, visible, stats + 2 * query);
          for (i64 j = 0; j < keys; j += LANES) {
            vec x = where(first_lanes(visible - j), *(vec *)(row + j) * scale, full(0));
            *(vec *)(row + j) = threshold ? x * dropout_mask(mask_index + j, seed, threshold) : x;
          }
        }
        matmul_panels(queries, dim, keys, (Matrix){weights, pitch, 1}, v_packed + first_key * PANEL, k_length,
                      out + q_offset, stride, 0);
      }
    }
  return status;
}

/* Write the gradients of q, k and v, given `grad_output`, which is shaped like q. `grad_bias` must start as zeros. It
   is [examples, heads, 2 * max_keys - 1], one copy per example, so that no two threads add to the same element. */
int attention_backward(ATTENTION_ARGUMENTS, const float *grad_output, float *grad_q, float *grad_k, float *grad_v,
                       float *grad_bias) {
  if (!are_starts_valid(examples, q_tokens, k_tokens, max_keys, causal || window >= 0, q_starts, k_starts, bias))
    return BAD_INDEX;
  i64 stride = heads * dim;
  i64 pitch = (ceil_div(max_keys, LANES) | 1) * LANES;
  i64 bias_size = 2 * max_keys - 1;
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status) collapse(2) schedule(dynamic)
  for (i64 e = 0; e < examples; e++)
    for (i64 h = 0; h < heads; h++) {
      i64 q_length = q_starts[e + 1] - q_starts[e], k_length = k_starts[e + 1] - k_starts[e];
      i64 k_offset = k_starts[e] * stride + h * dim;
      i64 transposed_size = packed_size(dim, max_keys);
      float *k_transposed =
          scratch(2 * transposed_size + packed_size(max_keys + QUERY_BLOCK, dim) + 2 * QUERY_BLOCK * pitch);
      if (!k_transposed) {
        status = NO_MEMORY;
        continue;
      }
      float *v_transposed = k_transposed + transposed_size;
      float *k_packed = v_transposed + transposed_size;
      float *block = k_packed + packed_size(max_keys, dim); /* a packed block of q or of grad_output */
      float *weights = block + packed_size(QUERY_BLOCK, dim);
      float *grads = weights + QUERY_BLOCK * pitch; /* first of the weights, then of the logits */
      pack_panels(dim, k_length, (Matrix){k + k_offset, 1, stride}, k_transposed);
      pack_panels(dim, k_length, (Matrix){v + k_offset, 1, stride}, v_transposed);
      pack_panels(k_length, dim, (Matrix){k + k_offset, stride, 1}, k_packed);
      for (i64 j = 0; window >= 0 && j < k_length; j++) {
        __builtin_memset(grad_k + k_offset + j * stride, 0, dim * sizeof(float));
        __builtin_memset(grad_v + k_offset + j * stride, 0, dim * sizeof(float));
      }
      /* The last block goes first: without a window it sees every key, so it initializes all of grad_k and grad_v. */
      for (i64 first = (q_length - 1) / QUERY_BLOCK * QUERY_BLOCK; first >= 0; first -= QUERY_BLOCK) {
        i64 queries = min(QUERY_BLOCK, q_length - first);
        i64 first_key = keys_start(first, window) / PANEL * PANEL;
        i64 keys = keys_end(first + queries - 1, k_length, causal, window) - first_key;
        i64 q_offset = (q_starts[e] + first) * stride + h * dim;
        matmul_panels(queries, keys, dim, (Matrix){q + q_offset, stride, 1}, k_transposed + first_key * dim, dim,
                      weights, pitch, 0);
        matmul_panels(queries, keys, dim, (Matrix){grad_output + q_offset, stride, 1}, v_transposed + first_key * dim,
                      dim, grads, pitch, 0);
        for (i64 i = first; i < first + queries; i++) {
          i64 visible = keys_end(i, k_length, causal, window) - first_key;
          i64 query = (q_starts[e] + i) * heads + h;
          i64 mask_index = query * max_keys + first_key;
          i64 bias_offset = max_keys - 1 - i + first_key;
          vec *row = (vec *)(weights + (i - first) * pitch), *grad = (vec *)(grads + (i - first) * pitch);
          mask_first((float *)row, keys_start(i, window) - first_key);
          vec dot = {0};
          for (i64 j = 0, n = 0; j < visible; j += LANES, n++) {
            vec logits = bias ? row[n] + load(bias + h * bias_size + bias_offset + j, visible - j) : row[n];
            row[n] = where(first_lanes(visible - j), vec_exp(logits - stats[2 * query]) * stats[2 * query + 1],
                           full(0));
            grad[n] = where(first_lanes(visible - j), grad[n], full(0));
            dot += row[n] * (threshold ? grad[n] * dropout_mask(mask_index + j, seed, threshold) : grad[n]);
          }
          float mean_grad = reduce_sum(dot);
          for (i64 j = 0, n = 0; j < keys; j += LANES, n++) {
            if (j >= visible) {
              row[n] = grad[n] = full(0);
              continue;
            }
            vec mask = threshold ? dropout_mask(mask_index + j, seed, threshold) : full(1);
            grad[n] = row[n] * (grad[n] * mask - mean_grad);
            row[n] *= mask;
            if (bias) {
              float *sum = grad_bias + (e * heads + h) * bias_size + bias_offset + j;
              store(sum, visible - j, load(sum, visible - j) + grad[n]);
            }
          }
        }
        int add = window >= 0 || first + queries < q_length;
        i64 grad_offset = k_offset + first_key * stride;
        matmul_panels(queries, dim, keys, (Matrix){grads, pitch, 1}, k_packed + first_key * PANEL, k_length,
                      grad_q + q_offset, stride, 0);
        pack_panels(queries, dim, (Matrix){q + q_offset, stride, 1}, block);
        matmul_panels(keys, dim, queries, (Matrix){grads, 1, pitch}, block, queries, grad_k + grad_offset, stride, add);
        pack_panels(queries, dim, (Matrix){grad_output + q_offset, stride, 1}, block);
        matmul_panels(keys, dim, queries, (Matrix){weights, 1, pitch}, block, queries, grad_v + grad_offset, stride, add);
      }
    }
  return status;
}
