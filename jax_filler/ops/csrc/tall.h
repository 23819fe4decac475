// Dense products of a tall matrix, which is read in place and once. Included once for each
// instruction set.
//
// The other factor is copied into panels of up to two vectors, padded with zeros.

constexpr int64_t kPanel = 2 * kLanes;

// What a tile reads: `scalars[row * row_stride + step * step_stride]`, and a panel's rows.
struct Factors {
  const float* scalars;
  int64_t row_stride, step_stride;
  const float* panel;
  int64_t steps;
};

// Walks through the rows that come next, a few bytes for each step of a tile.
struct Lookahead {
  uintptr_t address;
  int64_t bytes;
};

JF_INLINE int64_t PanelVectors(int64_t width, int64_t col) { return width - col > kLanes ? 2 : 1; }

JF_INLINE void Pack(const float* from, int64_t rows, int64_t width, float* to) {
  const int64_t whole = width / kPanel * kPanel;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < whole; col += kPanel) {
      __builtin_memcpy(to + col * rows + row * kPanel, from + row * width + col, 4 * kPanel);
    }
  }
  if (whole == width) return;
  const int64_t padded = PanelVectors(width, whole) * kLanes;
  to += whole * rows;
  std::fill_n(to, rows * padded, 0.0f);
  for (int64_t col = whole; col < width; ++col) {
    for (int64_t row = 0; row < rows; ++row) {
      to[row * padded + col - whole] = from[row * width + col];
    }
  }
}

// R rows by N vectors of the result, summed in registers. Only `cols` columns are written.
template <int R, int N, bool kAdd>
JF_INLINE void Tile(int64_t rows, const Factors& f, Lookahead& ahead, float* out, int64_t stride,
                    int64_t cols) {
  if constexpr (R > 1) {
    if (rows < R) return Tile<R - 1, N, kAdd>(rows, f, ahead, out, stride, cols);
  }
  constexpr int L = kLanes;
  Vec<L> sums[R * N];
  JF_UNROLL for (int v = 0; v < R * N; ++v) sums[v] = Vec<L>{};
  const float *scalars = f.scalars, *panel = f.panel, *end = panel + f.steps * N * L;
  uintptr_t address = ahead.address;
  for (; panel != end; panel += N * L, scalars += f.step_stride, address += ahead.bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    JF_UNROLL for (int r = 0; r < R; ++r) {
      const Vec<L> scalar = Splat<L>(scalars[r * f.row_stride]);
      JF_UNROLL for (int v = 0; v < N; ++v) sums[r * N + v] += scalar * Load<L>(panel + v * L);
    }
  }
  ahead.address = address;
  if (kAdd || cols >= N * L) {
    JF_UNROLL for (int v = 0; v < R * N; ++v) {
      float* to = out + v / N * stride + v % N * L;
      Store<L>(to, kAdd ? sums[v] + Load<L>(to) : sums[v]);
    }
  } else {
    float spare[R * N * L];
    JF_UNROLL for (int v = 0; v < R * N; ++v) Store<L>(spare + v * L, sums[v]);
    for (int64_t col = 0; col < cols; ++col) {
      JF_UNROLL for (int r = 0; r < R; ++r) out[r * stride + col] = spare[r * N * L + col];
    }
  }
}

template <int R>
JF_APART void MultiplyRows(const TallProduct p, const float* panels, int64_t row, int64_t end_row) {
  const int64_t count = (p.width + kPanel - 1) / kPanel;
  for (; row < end_row; row += R) {
    const float* x = p.x + row * p.depth;
    Lookahead ahead = {reinterpret_cast<uintptr_t>(x) + 4 * R * p.depth, (4 * R - 1) / count + 1};
    for (int64_t col = 0; col < p.width; col += kPanel) {
      const Factors f = {x, p.depth, 1, panels + col * p.depth, p.depth};
      float* out = p.out + row * p.width + col;
      if (R <= 6 && PanelVectors(p.width, col) == 2) {
        Tile<std::min(R, 6), 2, false>(end_row - row, f, ahead, out, p.width, p.width - col);
      } else {
        Tile<R, 1, false>(end_row - row, f, ahead, out, p.width, p.width - col);
      }
    }
  }
}

// Storage for panels that starts on a cache line.
class Panels {
 public:
  Panels(int64_t rows, int64_t width) : floats_(new float[rows * (width + kPanel) + 16]) {}
  float* data() const {
    return floats_.get() + -reinterpret_cast<uintptr_t>(floats_.get()) % 64 / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> floats_;
};

// Twelve sums fill the registers. With one vector a row, eight keep the multipliers busy.
inline void Run(const TallProduct& p, int64_t row, int64_t end_row) {
  const Panels panels(p.depth, p.width);
  Pack(p.kernel, p.depth, p.width, panels.data());
  (p.width > kLanes ? MultiplyRows<6> : MultiplyRows<8>)(p, panels.data(), row, end_row);
}

template <int R>
JF_APART void AddRows(const TransposedProduct p, const float* panels, int64_t row, int64_t steps) {
  const int64_t count = (p.width + kPanel - 1) / kPanel;
  const float* x = p.x + row * p.depth;
  const int64_t bytes = (p.IsSymmetric() ? 8 : 4) * R;  // half as many tiles share the walk
  Lookahead ahead = {reinterpret_cast<uintptr_t>(x + steps * p.depth), (bytes - 1) / count + 1};
  for (int64_t first = 0; first < p.depth; first += R) {
    const int64_t from = p.IsSymmetric() ? first / kPanel * kPanel : 0;
    for (int64_t col = from; col < p.width; col += kPanel) {
      const Factors f = {x + first, 1, p.depth, panels + col * steps, steps};
      float* out = p.out + first * p.stride + col;
      if (R <= 6 && PanelVectors(p.width, col) == 2) {
        Tile<std::min(R, 6), 2, true>(p.depth - first, f, ahead, out, p.stride, kPanel);
      } else {
        Tile<R, 1, true>(p.depth - first, f, ahead, out, p.stride, kPanel);
      }
    }
  }
}

inline void Run(const TransposedProduct& p, int64_t row, int64_t end_row) {
  // Few enough rows that a column of them stays in the nearest caches.
  const int64_t chunk = p.width > kLanes ? 64 : 32;
  const Panels panels(chunk, p.width);
  std::fill_n(p.out, p.depth * p.stride, 0.0f);
  for (; row < end_row; row += chunk) {
    const int64_t steps = std::min(chunk, end_row - row);
    Pack(p.y + row * p.width, steps, p.width, panels.data());
    (p.width > kLanes ? AddRows<6> : AddRows<8>)(p, panels.data(), row, steps);
  }
  // Of a Gram matrix the upper half was computed. The lower would have had the very same bits.
  for (int64_t i = 0; p.IsSymmetric() && i < p.depth; ++i) {
    for (int64_t j = 0; j < i; ++j) p.out[i * p.stride + j] = p.out[j * p.stride + i];
  }
}
