/* A whole layer of an encoder in inference, on packed weights. It works on a few hundred tokens at a time, which stay
   in the cache, and a short text pays Python's overhead once for the layer and not for each of its ten steps. */
#include "int8.c"
#include "packed.c"
#include "packed_attention.c"
#include "pointwise.c"

#define CHUNK_TOKENS 480

/* These three are declared for ctypes in structures.py. */
typedef struct {
  i64 inputs, outputs; /* 0 if the layer has no such matrix */
  const void *weights;
  const float *group_sums, *scales; /* of int8 weights, or null */
  const float *bias;
  i64 is_bf16;
} LinearWeights;

typedef struct {
  const float *weight, *bias; /* Without a weight, there is no norm. */
  double epsilon;
} NormWeights;

typedef struct {
  i64 heads, activation, is_pre_norm;
  LinearWeights qkv, o, wi, gate, wo;
  NormWeights attention_norm, feed_forward_norm;
} LayerWeights;

static int apply_linear(i64 threads, i64 rows, const LinearWeights *w, const float *x, float *out, i64 accumulate) {
  if (w->is_bf16)
    return packed_bf16_matmul(threads, rows, w->outputs, w->inputs, x, w->weights, w->bias, out, accumulate);
  if (!w->scales)
    return packed_matmul(threads, rows, 1, w->outputs, w->inputs, x, w->weights, w->bias, out, accumulate);
  return int8_matmul(threads, rows, w->outputs, w->inputs, x, w->weights, w->group_sums, w->scales, w->bias, out,
                     accumulate);
}

/* Write the layer norm of x [rows, width] to `out`, which may be x. */
static void layer_norm(i64 threads, i64 rows, i64 width, const NormWeights *norm, const float *x, float *out) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE / 4)
  for (i64 i = 0; i < rows; i++) {
    const float *row = x + i * width;
    vec sum = {0}, squares = {0};
    FOR_COLUMNS(j) sum += LOAD(row, j);
    float mean = reduce_sum(sum) / width;
    FOR_COLUMNS(j) {
      vec centered = where(first_lanes(width - j), LOAD(row, j) - mean, full(0));
      squares += centered * centered;
    }
    float scale = 1 / sqrtf(reduce_sum(squares) / width + (float)norm->epsilon);
    FOR_COLUMNS(j) {
      vec bias = norm->bias ? LOAD(norm->bias, j) : full(0);
      STORE(out + i * width, j, FMA((LOAD(row, j) - mean) * scale, LOAD(norm->weight, j), bias));
    }
  }
}

/* Return x times the normal distribution function, which is a rational minimax fit within 2e-7. */
INLINE vec gelu(vec x) {
  static const float numerator[] = {5.25061097e-8f, 8.43332418e-6f, 1.6954937e-4f, 4.80025355e-3f, 3.26524861e-2f,
                                    0.398942292f};
  static const float denominator[] = {8.17226319e-5f, 1.93045975e-3f, 2.84512844e-2f, 0.248514414f, 1};
  vec clamped = maximum(-maximum(-x, full(-5.6f)), full(-5.6f));
  vec square = clamped * clamped, p = full(-7.4680831e-11f), q = full(1.99197962e-6f);
  UNROLLED for (int i = 0; i < 6; i++) p = FMA(p, square, full(numerator[i]));
  UNROLLED for (int i = 0; i < 5; i++) q = FMA(q, square, full(denominator[i]));
  return x * where(x < -5.6f, full(0), 0.5f + clamped * p / q);
}

/* Replace x [rows, width] with activation(x) * gate, where `gate` may be null. */
static void activate_rows(i64 threads, i64 rows, i64 width, i64 activation, const float *gate, float *x) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE / 4)
  for (i64 i = 0; i < rows; i++) {
    float *row = x + i * width;
    vec derivative;
    if (activation == GELU) FOR_COLUMNS(j) STORE(row, j, gelu(LOAD(row, j)));
    else FOR_COLUMNS(j) STORE(row, j, activate(activation, LOAD(row, j), &derivative));
    if (gate) FOR_COLUMNS(j) STORE(row, j, LOAD(row, j) * LOAD(gate + i * width, j));
  }
}

/* Apply rotary positions in place to the queries and keys in `qkv` [tokens, 3, heads, dim]. */
static void rotate(i64 threads, i64 tokens, i64 heads, i64 dim, const float *cosines, const float *sines, float *qkv) {
  i64 width = dim / 2;
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > MIN_PARALLEL_SIZE / 4)
  for (i64 i = 0; i < tokens; i++)
    for (i64 h = 0; h < 2 * heads; h++) {
      float *x = qkv + (i * 3 * heads + h) * dim;
      FOR_COLUMNS(j) {
        vec cosine = LOAD(cosines + i * dim, j), sine = LOAD(sines + i * dim + width, j);
        vec first = LOAD(x, j), second = LOAD(x + width, j);
        STORE(x, j, FMA(first, cosine, -second * sine));
        STORE(x + width, j, FMA(second, cosine, first * sine));
      }
    }
}

/* Write to `counts` [examples] how many of each example's first tokens include all of `positions` [outputs]. */
static void count_queries(i64 examples, const i64 *starts, i64 outputs, const i64 *positions, i64 *counts) {
  for (i64 e = 0; e < examples; e++) counts[e] = positions ? 0 : starts[e + 1] - starts[e];
  for (i64 n = 0, e = 0; positions && n < outputs; n++) {
    while (positions[n] < starts[e]) e--;
    while (positions[n] >= starts[e + 1]) e++;
    if (positions[n] - starts[e] >= counts[e]) counts[e] = positions[n] - starts[e] + 1;
  }
}

/* Apply `layer` to x [tokens, width], and write the rows at `positions` [outputs], or else all, to `out`. `starts`,
   `window` and `bias` are as in attention.c. `cosines` and `sines` are null, or [tokens, dim] for rotary positions. */
int encoder_layer(i64 threads, i64 examples, i64 tokens, i64 outputs, i64 max_keys, i64 window,
                  const LayerWeights *layer, const i64 *starts, const i64 *positions, const float *bias,
                  const float *cosines, const float *sines, const float *x, float *out) {
  if (!are_starts_valid(examples, tokens, tokens, max_keys, 1, starts, starts, bias)) return BAD_INDEX;
  for (i64 n = 0; positions && n < outputs; n++)
    if ((uint64_t)positions[n] >= (uint64_t)tokens) return BAD_INDEX;
  i64 width = layer->o.outputs, inner = layer->wi.outputs, heads = layer->heads, dim = width / heads;
  i64 most_rows = min(tokens > outputs ? tokens : outputs, max_keys > CHUNK_TOKENS ? max_keys : CHUNK_TOKENS);
  i64 *query_counts = malloc(examples * sizeof(i64));
  i64 floats = (tokens + 4 * most_rows) * width + 2 * min(most_rows, CHUNK_TOKENS) * inner;
  float *attended = aligned_alloc(64, ceil_div(floats, 16) * 64);
  int status = query_counts && attended ? OK : NO_MEMORY;
  if (status) goto done;
  float *buffer = attended + tokens * width, *qkv = buffer + most_rows * width, *hidden = qkv + 3 * most_rows * width;
  count_queries(examples, starts, outputs, positions, query_counts);

  for (i64 first = 0, end; first < examples && !status; first = end) {
    for (end = first + 1; end < examples && starts[end + 1] - starts[first] <= CHUNK_TOKENS;) end++;
    i64 start = starts[first], rows = starts[end] - start;
    int normalizes = layer->is_pre_norm && layer->attention_norm.weight;
    if (normalizes) layer_norm(threads, rows, width, &layer->attention_norm, x + start * width, buffer);
    status |= apply_linear(threads, rows, &layer->qkv, normalizes ? buffer : x + start * width, qkv, 0);
    if (cosines) rotate(threads, rows, heads, dim, cosines + start * dim, sines + start * dim, qkv);
    status |= attend_packed(threads, end - first, heads, dim, max_keys, window, starts + first, query_counts + first,
                            qkv, bias, attended + start * width);
  }

  for (i64 start = 0; start < outputs && !status; start += CHUNK_TOKENS) {
    i64 rows = min(CHUNK_TOKENS, outputs - start);
    float *states = out + start * width, *gate = layer->gate.outputs ? hidden + rows * inner : NULL;
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_SIZE)
    for (i64 i = 0; i < rows; i++) {
      i64 token = positions ? positions[start + i] : start + i;
      __builtin_memcpy(states + i * width, x + token * width, width * sizeof(float));
      if (positions) __builtin_memcpy(buffer + i * width, attended + token * width, width * sizeof(float));
    }
    status |= apply_linear(threads, rows, &layer->o, positions ? buffer : attended + start * width, states, 1);
    float *normalized = layer->is_pre_norm ? buffer : states;
    layer_norm(threads, rows, width, layer->is_pre_norm ? &layer->feed_forward_norm : &layer->attention_norm, states,
               normalized);
    status |= apply_linear(threads, rows, &layer->wi, normalized, hidden, 0);
    if (gate) status |= apply_linear(threads, rows, &layer->gate, normalized, gate, 0);
    activate_rows(threads, rows, inner, layer->activation, gate, hidden);
    status |= apply_linear(threads, rows, &layer->wo, hidden, states, 1);
    if (!layer->is_pre_norm) layer_norm(threads, rows, width, &layer->feed_forward_norm, states, states);
  }
done:
  free(query_counts);
  free(attended);
  return status;
}
