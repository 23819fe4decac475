// The sparse product. Included once for each instruction set.
//
// Rows are taken in blocks. A block's entries are first listed, without a branch, as clamped
// offsets into x; zeros drop out there, since a branch on them could not be predicted. Then each
// row is summed in registers, a tile of the width at a time. A width that is no multiple of the
// vector ends in an overlapping one, so nothing is masked and nothing is read past a row.

constexpr int64_t kBlockEntries = 512;
constexpr int kTileVectors = 8;
constexpr int kMaxLookahead = 32;

struct Block {
  int64_t first_row, n_rows, first_entry, n_entries;
  int64_t* sources;  // Offsets into x, followed by kMaxLookahead valid ones to prefetch.
  float* weights;    // For one head.
  int32_t* positions;  // Of the values, for several heads.
  int32_t* kept;       // For each entry and the end, how many before it were listed.

  // Where the block's row ends in the lists.
  JF_INLINE int64_t End(const Pattern& pattern, int64_t row) const {
    const int64_t entry = pattern.indptr[first_row + row + 1] - first_entry;
    return kept[std::clamp<int64_t>(entry, 0, n_entries)];
  }
};

// Holds a block's lists, and grows to fit a hub.
class BlockMemory {
 public:
  Block Next(const Pattern& pattern, int64_t row, int64_t end_row) {
    const int64_t first = pattern.Start(row);
    int64_t stop = row + 1;
    while (stop < end_row && pattern.indptr[stop + 1] - first <= kBlockEntries) ++stop;
    const int64_t count = std::max<int64_t>(pattern.Start(stop) - first, 0);
    if (count > capacity_) {
      capacity_ = std::max(count, kBlockEntries);
      sources_.reset(new int64_t[capacity_ + kMaxLookahead]);
      weights_.reset(new float[capacity_]);
      positions_.reset(new int32_t[capacity_]);
      kept_.reset(new int32_t[capacity_ + 1]);
    }
    return {row, stop - row, first, count,
            sources_.get(), weights_.get(), positions_.get(), kept_.get()};
  }

 private:
  int64_t capacity_ = -1;
  std::unique_ptr<int64_t[]> sources_;
  std::unique_ptr<float[]> weights_;
  std::unique_ptr<int32_t[]> positions_, kept_;
};

// Ends the lists, and lets prefetching run on into the next block.
JF_INLINE void CloseLists(const Pattern& pattern, const Block& block, int64_t count,
                          int64_t stride) {
  block.kept[block.n_entries] = count;
  const int64_t next = block.first_entry + block.n_entries;
  for (int k = 0; k < kMaxLookahead; ++k) {
    block.sources[count + k] = pattern.Col(std::min(next + k, pattern.nnz - 1)) * stride;
  }
}

template <bool kPermuted>
void ListNonzeros(const Pattern pattern, const Block block, const float* values, int64_t heads,
                  int64_t stride) {
  int64_t count = 0;
  for (int64_t k = 0; k < block.n_entries; ++k) {
    const int64_t entry = block.first_entry + k;
    const int64_t position = kPermuted ? Clamped(pattern.order[entry], pattern.nnz) : entry;
    uint32_t bits;
    __builtin_memcpy(&bits, values + position * heads, sizeof bits);
    __builtin_memcpy(block.weights + count, &bits, sizeof bits);
    block.sources[count] = pattern.Col(entry) * stride;
    block.kept[k] = count;
    count += (bits << 1) != 0;
  }
  CloseLists(pattern, block, count, stride);
}

inline void ListAll(const Pattern pattern, const Block block, int64_t stride) {
  for (int64_t k = 0; k < block.n_entries; ++k) {
    block.positions[k] = pattern.Position(block.first_entry + k);
    block.sources[k] = pattern.Col(block.first_entry + k) * stride;
    block.kept[k] = k;
  }
  CloseLists(pattern, block, block.n_entries, stride);
}

template <class T>
JF_INLINE bool WorthPrefetching(const Product<T>& p) {
  return p.pattern.n_cols * p.heads * p.width * int64_t{sizeof(T)} > kPrefetchAboveBytes;
}

// One head, in tiles of N vectors of L lanes.
template <class T, int L, int N>
void SumTiles(const Product<T> p, const Block block, int64_t head) {
  constexpr int kLookahead = std::clamp<int>(JF_AHEAD / (N * L * sizeof(T)), 2, kMaxLookahead);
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
        if (prefetch) Prefetch(x + block.sources[k + kLookahead], N * L);
        const T* source = x + block.sources[k];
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
void SumHeadGroup(const Product<T> p, const Block block, int64_t head) {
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
      if (prefetch) Prefetch(x + block.sources[k + kMaxLookahead / 2], G * N * L);
      const T* source = x + block.sources[k];
      const float* weights = p.values + block.positions[k] * p.heads + head;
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
  const int64_t stride = p.heads * p.width;
  BlockMemory memory;
  while (row < end_row) {
    const Block block = memory.Next(p.pattern, row, end_row);
    if (p.heads > 1 && p.width <= 2 * L) {
      // Looking for zeros in each narrow head would cost more than multiplying by them.
      ListAll(p.pattern, block, stride);
      p.width == L ? SumNarrowHeads<T, L, 1>(p, block) : SumNarrowHeads<T, L, 2>(p, block);
    } else {
      for (int64_t head = 0; head < p.heads; ++head) {
        const auto list = p.pattern.order ? ListNonzeros<true> : ListNonzeros<false>;
        list(p.pattern, block, p.values + head, p.heads, stride);
        SumHead<T, L>(p, block, head);
      }
    }
    row += block.n_rows;
  }
}
