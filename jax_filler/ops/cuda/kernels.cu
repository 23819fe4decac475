// The sparse kernels for NVIDIA GPUs. They use no atomics, so every run gives the same bits.
//
// Sizes are an operand, so one compilation serves all shapes. They are trusted; ids and offsets are
// clamped, since a stray read would end the process. Threads share nothing but `__shfl_down_sync`,
// which lets the tests run this file as loops on a CPU.

typedef long long Offset;

struct Sizes {
  int n_rows, n_cols, nnz, heads;
  int width;     // Threads for each row, or for `dots` the packs in each head.
  int chunk;     // Entries that one thread sums, or for `dots` the threads for each product.
  int variant;   // Whether values are permuted, or for `softmax` whether each head has weights.
  float slope;
};

struct Bf16 {
  unsigned short bits;
};

// N neighbouring columns, which one instruction loads.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

__device__ inline float Widened(float value) { return value; }
__device__ inline float Widened(Bf16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
__device__ inline void Narrow(float value, float& to) { to = value; }
__device__ inline void Narrow(float value, Bf16& to) {
  const unsigned bits = __float_as_uint(value);
  to.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;  // Ties to even.
}

__device__ inline Offset Thread() { return Offset(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline Offset Clamped(int id, int size) { return min(unsigned(id), unsigned(size - 1)); }
__device__ inline int Start(const Sizes& s, const int* indptr, int row) {
  return min(max(indptr[row], 0), s.nnz);
}

// ---- Reductions over rows. Each says how an entry joins a sum, and how two sums merge. ----

template <class T, int N>
struct Product {
  typedef Pack<float, N> Sum;
  typedef Pack<T, N> Result;
  const int* __restrict__ cols;
  const int* __restrict__ order;
  const float* __restrict__ values;
  const Pack<T, N>* __restrict__ x;

  __device__ static Sum Empty() { return Sum{}; }
  __device__ void Add(const Sizes& s, int, int entry, int column, Sum& sum) const {
    const Offset position = s.variant ? Clamped(order[entry], s.nnz) : entry;
    const float value = values[position * s.heads + column / (s.width / s.heads)];
    const Offset source = Clamped(cols[entry], s.n_cols) * s.width + column;
    const Pack<T, N> term = value != 0 ? x[source] : Pack<T, N>{};  // A dropped edge is not read.
    for (int k = 0; k < N; ++k) sum.at[k] += value * Widened(term.at[k]);
  }
  __device__ static void Merge(Sum part, Sum& sum) {
    for (int k = 0; k < N; ++k) sum.at[k] += part.at[k];
  }
  __device__ static Result Finish(Sum sum) {
    Result result;
    for (int k = 0; k < N; ++k) Narrow(sum.at[k], result.at[k]);
    return result;
  }
};

struct Total {
  typedef float Sum;
  typedef float Result;
  const int* __restrict__ order;
  const float* __restrict__ values;

  __device__ static Sum Empty() { return 0; }
  __device__ void Add(const Sizes& s, int, int entry, int head, Sum& sum) const {
    sum += values[(s.variant ? Clamped(order[entry], s.nnz) : entry) * s.heads + head];
  }
  __device__ static void Merge(Sum part, Sum& sum) { sum += part; }
  __device__ static Result Finish(Sum sum) { return sum; }
};

// A row's largest logit and its sum of `weight * exp(logit - largest)`, in one pass.
struct Softmax {
  typedef Pack<float, 2> Sum;
  typedef Sum Result;
  const int* __restrict__ cols;
  const float* __restrict__ weights;
  const float* __restrict__ by_row;
  const float* __restrict__ by_col;

  __device__ static Sum Empty() { return Sum{{-3.4e38f, 0}}; }
  __device__ void Add(const Sizes& s, int row, int entry, int head, Sum& sum) const {
    const float weight = weights[s.variant ? Offset(entry) * s.heads + head : entry];
    const float score = by_row[Offset(row) * s.heads + head] +
                        by_col[Clamped(cols[entry], s.n_cols) * s.heads + head];
    if (weight > 0) Merge(Sum{{score > 0 ? score : s.slope * score, weight}}, sum);
  }
  __device__ static void Merge(Sum part, Sum& sum) {
    const float peak = fmaxf(sum.at[0], part.at[0]);
    sum = Sum{{peak, sum.at[1] * expf(sum.at[0] - peak) + part.at[1] * expf(part.at[0] - peak)}};
  }
  __device__ static Result Finish(Sum sum) { return sum; }
};

template <class Op>
__device__ inline typename Op::Sum SumEntries(const Sizes& s, const Op& op, int row, int begin,
                                              int end, int column) {
  typename Op::Sum sum = Op::Empty();
#pragma unroll 4
  for (int entry = begin; entry < end; ++entry) op.Add(s, row, entry, column, sum);
  return sum;
}

__device__ inline int RowOf(const Sizes& s, const int* indptr, int entry) {
  int low = 0, high = s.n_rows;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (indptr[middle] <= entry) low = middle; else high = middle;
  }
  return low;
}

// No thread sums a hub alone: the entries are cut into equal chunks, and a row longer than a chunk
// is summed chunk by chunk. A chunk meets at most two such rows, one at each of its ends.
template <class Op>
__device__ void SumParts(const Sizes s, const int* indptr, const Op op, typename Op::Sum* parts) {
  const Offset chunk = Thread() / s.width, count = Start(s, indptr, s.n_rows);
  if (chunk * s.chunk >= count) return;
  const int column = Thread() % s.width, begin = chunk * s.chunk;
  const int end = min((chunk + 1) * s.chunk, count);
  const int rows[2] = {RowOf(s, indptr, begin), RowOf(s, indptr, end - 1)};
  for (int side = 0; side < (rows[0] == rows[1] ? 1 : 2); ++side) {
    const int row = side ? rows[1] : rows[0];
    const int first = Start(s, indptr, row), last = Start(s, indptr, row + 1);
    if (last - first <= s.chunk) continue;
    parts[(2 * chunk + side) * s.width + column] =
        SumEntries(s, op, row, max(first, begin), min(last, end), column);
  }
}

template <class Op>
__device__ void SumRows(const Sizes s, const int* indptr, const Op op,
                        const typename Op::Sum* parts, typename Op::Result* out) {
  if (Thread() / s.width >= s.n_rows) return;
  const int row = Thread() / s.width, column = Thread() % s.width;
  const int begin = Start(s, indptr, row), end = Start(s, indptr, row + 1);
  typename Op::Sum sum = Op::Empty();
  if (end - begin <= s.chunk) {
    sum = SumEntries(s, op, row, begin, end, column);
  } else {
    for (Offset chunk = begin / s.chunk; chunk * s.chunk < end; ++chunk) {
      Op::Merge(parts[(2 * chunk + (chunk * s.chunk < begin)) * s.width + column], sum);
    }
  }
  out[Thread()] = Op::Finish(sum);
}

// ---- One dot product an entry and head, by a group of neighbouring threads. ----

template <class T, int N>
__device__ void Dots(const Sizes s, const int* indptr, const int* __restrict__ rows,
                     const int* __restrict__ cols, const Pack<T, N>* __restrict__ a,
                     const Pack<T, N>* __restrict__ b, float* out) {
  const Offset product = Thread() / s.chunk, entry = product / s.heads;
  const int lane = Thread() % s.chunk, head = product % s.heads;
  float sum = 0;
  if (entry < Start(s, indptr, s.n_rows)) {
    a += (Clamped(rows[entry], s.n_rows) * s.heads + head) * s.width;
    b += (Clamped(cols[entry], s.n_cols) * s.heads + head) * s.width;
    for (int column = lane; column < s.width; column += s.chunk) {
      const Pack<T, N> left = a[column], right = b[column];
      for (int k = 0; k < N; ++k) sum += Widened(left.at[k]) * Widened(right.at[k]);
    }
  }
  // No thread may have returned: a shuffle waits for the whole warp.
  for (int step = s.chunk / 2; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step, s.chunk);
  if (lane == 0 && entry < s.nnz) out[product] = sum;
}

// ---- Entry points. XLA passes the operands, and then the result. ----

#define KERNEL extern "C" __global__ void
#define LIST(...) __VA_ARGS__

#define REDUCTION(name, Op, parameters, arguments)                                            \
  KERNEL name##_parts(const Sizes* s, const int* indptr, LIST parameters, Op::Sum* parts) {   \
    SumParts(*s, indptr, Op{LIST arguments}, parts);                                          \
  }                                                                                           \
  KERNEL name##_rows(const Sizes* s, const int* indptr, LIST parameters, const Op::Sum* parts, \
                     Op::Result* out) {                                                       \
    SumRows(*s, indptr, Op{LIST arguments}, parts, out);                                      \
  }

#define PRODUCTS(name, T, N)                                                                  \
  typedef Product<T, N> Product_##name;                                                       \
  typedef Pack<T, N> Pack_##name;                                                             \
  REDUCTION(product_##name, Product_##name,                                                   \
            (const int* cols, const int* order, const float* values, const Pack_##name* x),   \
            (cols, order, values, x))                                                         \
  KERNEL dots_##name(const Sizes* s, const int* indptr, const int* rows, const int* cols,     \
                     const Pack_##name* a, const Pack_##name* b, float* out) {                \
    Dots(*s, indptr, rows, cols, a, b, out);                                                  \
  }

PRODUCTS(float32_1, float, 1)
PRODUCTS(float32_4, float, 4)
PRODUCTS(bfloat16_1, Bf16, 1)
PRODUCTS(bfloat16_4, Bf16, 4)
REDUCTION(total, Total, (const int* order, const float* values), (order, values))
REDUCTION(softmax, Softmax,
          (const int* cols, const float* weights, const float* by_row, const float* by_col),
          (cols, weights, by_row, by_col))
