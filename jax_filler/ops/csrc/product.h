// The sparse product. Included once for each instruction set.
//
// Each row is summed in registers, a tile of the width at a time. A width that is no multiple of
// the vector ends in an overlapping one, so nothing is masked and nothing is read past a row.

constexpr int kTileVectors = 8;
constexpr int kBytesAhead = 2048;
constexpr int64_t kCyclesToCompact = 2;  // For each entry of a block.

template <class T>
JF_INLINE bool WorthPrefetching(const Product<T>& p) {
  return p.pattern.n_cols * p.heads * p.width * int64_t{sizeof(T)} > kPrefetchAboveBytes;
}

// One head, in tiles of N vectors of L lanes.
template <class T, int L, int N>
JF_APART void SumTiles(const Product<T> p, const Block block, int64_t head) {
  constexpr int kLookahead = std::min<int>(kBytesAhead / (N * L * sizeof(T)), kMaxLookahead);
  const int64_t stride = p.heads * p.width;
  const int64_t tile = std::min<int64_t>(N * L, p.width), last = tile - L;
  const bool prefetch = WorthPrefetching(p);
  T* out = p.out + block.first_row * stride + head * p.width;
  int64_t begin = 0;
  for (int64_t row = 0; row < block.n_rows; ++row, out += stride) {
    const int64_t end = block.End(p.pattern, row);
    for (int64_t done = 0; done < p.width; done += tile) {
      const int64_t start = std::min(done, p.width - tile);
      const T* x = p.x + head * p.width + start;
      Vec<L> sums[N];
      JF_UNROLL for (int v = 0; v < N; ++v) sums[v] = Vec<L>{};
      for (int64_t k = begin; k < end; ++k) {
        if (prefetch) Prefetch<N * L>(x + block.sources[k + kLookahead] * stride);
        const T* source = x + block.sources[k] * stride;
        const Vec<L> weight = Splat<L>(block.weights[k]);
        JF_UNROLL for (int v = 0; v < N; ++v) {
          sums[v] += weight * Load<L>(source + (v < N - 1 ? v * L : last));
        }
      }
      JF_UNROLL for (int v = 0; v < N; ++v) {
        Store<L>(out + start + (v < N - 1 ? v * L : last), sums[v]);
      }
    }
    begin = end;
  }
}

template <class T, int L, int N = (L == kLanes ? kTileVectors : 2)>
void SumHead(const Product<T>& p, const Block& block, int64_t head) {
  if constexpr (N > 1) {
    const int64_t vectors = (p.width + L - 1) / L;
    const int64_t tiles = (vectors + kTileVectors - 1) / kTileVectors;
    if (vectors <= (N - 1) * tiles) return SumHead<T, L, N - 1>(p, block, head);
  }
  SumTiles<T, L, N>(p, block, head);
}

// G narrow heads at once, of N vectors each.
template <class T, int L, int N, int G>
JF_APART void SumHeadGroup(const Product<T> p, const Block block, int64_t head) {
  const int64_t width = N == 1 ? L : p.width, stride = p.heads * width, last = width - L;
  const bool prefetch = WorthPrefetching(p);
  const T* x = p.x + head * width;
  T* out = p.out + block.first_row * stride + head * width;
  int64_t begin = 0;
  for (int64_t row = 0; row < block.n_rows; ++row, out += stride) {
    const int64_t end = block.End(p.pattern, row);
    Vec<L> sums[G * N];
    JF_UNROLL for (int v = 0; v < G * N; ++v) sums[v] = Vec<L>{};
    for (int64_t k = begin; k < end; ++k) {
      if (prefetch) Prefetch<G * N * L>(x + block.sources[k + kMaxLookahead / 2] * stride);
      const T* source = x + block.sources[k] * stride;
      const float* weights = p.values + p.pattern.Position(block.first_entry + k) * p.heads + head;
      JF_UNROLL for (int v = 0; v < G * N; ++v) {
        sums[v] += Splat<L>(weights[v / N]) * Load<L>(source + v / N * width + v % N * last);
      }
    }
    JF_UNROLL for (int v = 0; v < G * N; ++v) {
      Store<L>(out + v / N * width + v % N * last, sums[v]);
    }
    begin = end;
  }
}

template <class T, int L, int N>
void SumNarrowHeads(const Product<T>& p, const Block& block) {
  int64_t head = 0;
  for (; head + 4 <= p.heads; head += 4) SumHeadGroup<T, L, N, 4>(p, block, head);
  for (; head < p.heads; ++head) SumHeadGroup<T, L, N, 1>(p, block, head);
}

template <class T, int L = kLanes>
void Run(const Product<T>& p, int64_t row, int64_t end_row) {
  if constexpr (L > 1) {
    if (p.width < L) return Run<T, L / 2>(p, row, end_row);
  }
  const int64_t cycles_each = (2 + p.width / 8) * (WorthPrefetching(p) ? 4 : 1);
  BlockMemory memory;
  while (row < end_row) {
    Block block = memory.Next(p.pattern, row, end_row);
    if (p.heads > 1 && p.width <= 2 * L) {
      // Looking for zeros in each narrow head would cost more than multiplying by them.
      ListSources(p.pattern, block);
      p.width == L ? SumNarrowHeads<T, L, 1>(p, block) : SumNarrowHeads<T, L, 2>(p, block);
    } else {
      for (int64_t head = 0; head < p.heads; ++head) {
        ListSources(p.pattern, block);
        const int64_t zeros = ListWeights(p.pattern, block, p.values + head, p.heads);
        block.compacted = zeros * cycles_each > kCyclesToCompact * block.n_entries;
        if (block.compacted) Compact(block);
        SumHead<T, L>(p, block, head);
      }
    }
    row += block.n_rows;
  }
}
