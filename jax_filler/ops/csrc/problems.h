// What the kernels are given. Sizes come from the buffers, and are trusted. Index contents are
// not: every id and offset is clamped, so a corrupt index gives wrong numbers and nothing worse.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jax_filler {

struct Bf16 {
  uint16_t bits;
};

inline int64_t Clamped(int32_t id, int64_t size) {
  return std::min(static_cast<uint32_t>(id), static_cast<uint32_t>(size - 1));
}

// Compressed rows. All sizes are above 0.
struct Pattern {
  const int32_t* indptr;
  const int32_t* cols;
  const int32_t* order;  // Where each entry's value is, or null for its own position.
  int64_t n_rows, n_cols, nnz;

  int64_t Start(int64_t row) const { return std::clamp<int64_t>(indptr[row], 0, nnz); }
  int64_t Col(int64_t entry) const { return Clamped(cols[entry], n_cols); }
  int64_t Position(int64_t entry) const { return order ? Clamped(order[entry], nnz) : entry; }
};

// out[i, h] = sum of values[e, h] * x[j, h] over the entries e = (i, j).
template <class T>
struct Product {
  Pattern pattern;
  const float* values;
  const T* x;
  T* out;
  int64_t heads, width;
};

// out[e, h] = a[i, h] . b[j, h] for each entry e = (i, j).
template <class T>
struct Dots {
  const int32_t* rows;
  const int32_t* cols;
  const T* a;
  const T* b;
  float* out;
  int64_t n_rows, n_cols, heads, width;
};

struct Scores {
  const float* by_row;
  const float* by_col;
  int64_t heads;
  float slope;
};

struct Attention {
  Pattern pattern;
  Scores scores;
  const float* weights;
  bool weights_per_head;
  float* alpha;
};

// The gradient for each entry's summed score, and its sum over each row.
struct AttentionGradient {
  Pattern pattern;
  Scores scores;
  const float* alpha;
  const float* d_alpha;
  float* d_entries;
  float* d_rows;
};

// out[i, h] = sum of values[e, h] over the entries of row i.
struct RowSums {
  Pattern pattern;
  const float* values;
  float* out;
  int64_t heads;
};

// out [rows, width] = x [rows, depth] @ kernel [depth, width].
struct TallProduct {
  const float* x;
  const float* kernel;
  float* out;
  int64_t depth, width;
};

// out [depth, width] = x [rows, depth]^T @ y [rows, width]. Rows of `out` are `stride` apart, and
// padded to whole vectors.
struct TransposedProduct {
  const float* x;
  const float* y;
  float* out;
  int64_t depth, width, stride;

  bool IsSymmetric() const { return x == y && depth == width; }
};

}  // namespace jax_filler
