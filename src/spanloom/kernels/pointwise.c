/* Elementwise and row-wise operations, each fused into one pass over memory. */
#pragma once
#include "vectors.h"

/* Sums down a column are returned as one partial sum per this many rows, for the caller to add. That way the result
   does not depend on the number of threads. */
#define PARTIAL_ROWS 64
enum { IDENTITY, RELU, GELU_TANH, SILU, GELU }; /* Only layer.c computes GELU. */
typedef uint16_t bf16vec __attribute__((vector_size(2 * LANES), aligned(2)));

/* Load the vector at index i of x [size], which holds fp32 or bf16. */
INLINE vec load_as(const void *x, i64 is_bf16, i64 i, i64 size) {
  if (!is_bf16) return load((const float *)x + i, size - i);
  bf16vec bits = {0};
  if (size - i >= LANES) bits = *(const bf16vec *)((const uint16_t *)x + i);
  else __builtin_memcpy(&bits, (const uint16_t *)x + i, 2 * (size - i));
  return (vec)(__builtin_convertvector(bits, uvec) << 16);
}

/* Store `value` at index i of x [size], as fp32 or as bf16 rounded to nearest even. */
INLINE void store_as(void *x, i64 is_bf16, i64 i, i64 size, vec value) {
  if (!is_bf16) return store((float *)x + i, size - i, value);
  bf16vec rounded = __builtin_convertvector(round_to_bf16(value), bf16vec);
  if (size - i >= LANES) *(bf16vec *)((uint16_t *)x + i) = rounded;
  else __builtin_memcpy((uint16_t *)x + i, &rounded, 2 * (size - i));
}

/* Return the activation of x, and write its derivative to `derivative`. */
INLINE vec activate(i64 activation, vec x, vec *derivative) {
  if (activation <= RELU) {
    ivec is_zero = activation == RELU ? x <= 0 : (ivec){0};
    *derivative = where(is_zero, full(0), full(1));
    return where(is_zero, full(0), x);
  }
  /* SiLU and the tanh form of GELU are both x * sigmoid(u), with u = a * x + b * x^3. */
  float a = activation == SILU ? 1 : 1.5957691216f;
  float b = activation == SILU ? 0 : 1.5957691216f * 0.044715f;
  vec u = x * (a + b * x * x);
  vec exp_u = vec_exp(where(u < 0, u, -u)); /* e^-|u| cannot overflow. */
  vec reciprocal = 1 / (1 + exp_u);
  vec sigmoid = where(u < 0, exp_u * reciprocal, reciprocal);
  *derivative = sigmoid + x * exp_u * reciprocal * reciprocal * (a + 3 * b * x * x);
  return x * sigmoid;
}

/* Write dropout(activation(x) * gate) + residual to `out`. All are [size]. `gate` has the type of x, `residual` has the
   type of `out`, and either may be null. `seed` and `threshold` are as in `dropout_mask`. */
int activation_forward(i64 threads, i64 size, i64 activation, i64 seed, i64 threshold, i64 is_bf16, i64 is_out_bf16,
                       const void *x, const void *gate, const void *residual, void *out) {
#pragma omp parallel for num_threads(threads) if (size > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < size; i += LANES) {
    vec derivative;
    vec y = activate(activation, load_as(x, is_bf16, i, size), &derivative);
    if (gate) y *= load_as(gate, is_bf16, i, size);
    if (threshold) y *= dropout_mask(i, seed, threshold);
    store_as(out, is_out_bf16, i, size, residual ? y + load_as(residual, is_out_bf16, i, size) : y);
  }
  return OK;
}

/* Write the gradients of x and `gate` for `activation_forward`. All are [size]. An ungated identity needs no x. */
int activation_backward(i64 threads, i64 size, i64 activation, i64 seed, i64 threshold, i64 is_bf16, i64 is_out_bf16,
                        const void *x, const void *gate, const void *grad_output, void *grad_x, void *grad_gate) {
#pragma omp parallel for num_threads(threads) if (size > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < size; i += LANES) {
    vec derivative;
    vec y = activate(activation, x ? load_as(x, is_bf16, i, size) : full(0), &derivative);
    vec grad = load_as(grad_output, is_out_bf16, i, size);
    if (threshold) grad *= dropout_mask(i, seed, threshold);
    if (gate) {
      store_as(grad_gate, is_bf16, i, size, grad * y);
      grad *= load_as(gate, is_bf16, i, size);
    }
    store_as(grad_x, is_bf16, i, size, grad * derivative);
  }
  return OK;
}

/* These loop over a row of `width` floats a vector at a time, and load or store the vector at column j. */
#define FOR_COLUMNS(j) for (i64 j = 0; j < width; j += LANES)
#define LOAD(row, j) load((row) + j, width - j)
#define STORE(row, j, value) store((row) + j, width - j, value)

/* Write the RMS norm of x [rows, width], times `weight` [width], to `out`, and 1 / RMS to `scales` [rows]. */
int rms_norm_forward(i64 threads, i64 rows, i64 width, double epsilon, const float *x, const float *weight,
                     float *scales, float *out) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++) {
    vec squares = {0};
    FOR_COLUMNS(j) squares += LOAD(x + i * width, j) * LOAD(x + i * width, j);
    float scale = scales[i] = 1 / sqrtf(reduce_sum(squares) / width + (float)epsilon);
    FOR_COLUMNS(j) STORE(out + i * width, j, LOAD(x + i * width, j) * scale * LOAD(weight, j));
  }
  return OK;
}

/* Write `grad_x` [rows, width], and add to `grad_weight` [rows / PARTIAL_ROWS, width], which must start as zeros. */
int rms_norm_backward(i64 threads, i64 rows, i64 width, const float *x, const float *weight, const float *scales,
                      const float *grad_output, float *grad_x, float *grad_weight) {
#pragma omp parallel for num_threads(threads) schedule(static, PARTIAL_ROWS) if (rows * width > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++) {
    const float *row = x + i * width, *grad = grad_output + i * width;
    const float scale = scales[i];
    float *partial_sum = grad_weight + i / PARTIAL_ROWS * width;
    vec dot = {0};
    FOR_COLUMNS(j) dot += LOAD(grad, j) * LOAD(weight, j) * LOAD(row, j);
    float mean = reduce_sum(dot) * scale / width;
    FOR_COLUMNS(j) {
      vec normed = LOAD(row, j) * scale;
      STORE(grad_x + i * width, j, (LOAD(grad, j) * LOAD(weight, j) - normed * mean) * scale);
      STORE(partial_sum, j, LOAD(partial_sum, j) + LOAD(grad, j) * normed);
    }
  }
  return OK;
}

/* Replace `logits` [rows, width] with softmax(logits) * weights * (1 + 2 * z_loss * log_z), and write each row's
   logsumexp to `log_z`. `weights` and `log_z` are [rows]. */
int weighted_softmax(i64 threads, i64 rows, i64 width, double z_loss, const float *weights, float *logits,
                     float *log_z) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++) {
    float max_logit;
    float *row = logits + i * width;
    float sum = unnormalized_softmax(row, width, &max_logit);
    log_z[i] = max_logit + logf(sum);
    float scale = weights[i] * (1 + 2 * (float)z_loss * log_z[i]) / sum;
    FOR_COLUMNS(j) STORE(row, j, LOAD(row, j) * scale);
  }
  return OK;
}

/* Sum the squares of x [rows, width] along each row into `row_sums` [rows], weighted by `weights` [width] unless null.
   Unless `column_sums` [rows / PARTIAL_ROWS, width] is null, sum them down the columns too. It must start as zeros. */
int sum_squares(i64 threads, i64 rows, i64 width, const float *x, const float *weights, float *row_sums,
                float *column_sums) {
#pragma omp parallel for num_threads(threads) schedule(static, PARTIAL_ROWS) if (rows * width > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++) {
    vec sum = {0};
    FOR_COLUMNS(j) {
      vec square = LOAD(x + i * width, j) * LOAD(x + i * width, j);
      sum += weights ? square * LOAD(weights, j) : square;
      if (column_sums)
        STORE(column_sums + i / PARTIAL_ROWS * width, j, LOAD(column_sums + i / PARTIAL_ROWS * width, j) + square);
    }
    row_sums[i] = reduce_sum(sum);
  }
  return OK;
}

/* Subtract x [rows, width], scaled by `row_scales` [rows] and `column_scales` [width], from `out` in place. */
int subtract_scaled(i64 threads, i64 rows, i64 width, float *out, const float *x, const float *row_scales,
                    const float *column_scales) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++)
    FOR_COLUMNS(j) STORE(out + i * width, j,
                         LOAD(out + i * width, j) - LOAD(x + i * width, j) * row_scales[i] * LOAD(column_scales, j));
  return OK;
}
