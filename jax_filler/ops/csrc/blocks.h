// A block of rows, with its entries listed for the product's inner loop. Included once for each
// instruction set.
//
// Listing clamps the ids, fetches permuted values, and drops zeros without a branch, which could
// not be predicted after dropout.

constexpr int64_t kBlockEntries = 512;
constexpr int kMaxLookahead = 32;

struct Block {
  int64_t first_row, n_rows, first_entry, n_entries;
  uint32_t* sources;  // Rows of x, followed by at least kMaxLookahead more to prefetch.
  float* weights;
  int32_t* kept;  // For each entry and the end, how many nonzeros come before it.
  bool compacted = false;

  // Where the block's row ends in the lists.
  JF_INLINE int64_t End(const Pattern& pattern, int64_t row) const {
    const int64_t entry = pattern.indptr[first_row + row + 1] - first_entry;
    const int64_t end = std::clamp<int64_t>(entry, 0, n_entries);
    return compacted ? kept[end] : end;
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
    if (count + kMaxLookahead > capacity_) {
      capacity_ = std::max(count, kBlockEntries) + kMaxLookahead;
      sources_.reset(new uint32_t[capacity_]);
      weights_.reset(new float[capacity_]);
      kept_.reset(new int32_t[capacity_]);
    }
    return {row, stop - row, first, count, sources_.get(), weights_.get(), kept_.get()};
  }

 private:
  int64_t capacity_ = 0;
  std::unique_ptr<uint32_t[]> sources_;
  std::unique_ptr<float[]> weights_;
  std::unique_ptr<int32_t[]> kept_;
};

// Runs on into the next block, so that prefetching does too.
JF_APART void ListSources(const Pattern pattern, const Block block) {
  const int64_t wanted = block.n_entries + kMaxLookahead;
  const int64_t count = std::min(wanted, pattern.nnz - block.first_entry);
  const int32_t* cols = pattern.cols + block.first_entry;
  for (int64_t k = 0; k < count; ++k) block.sources[k] = Clamped(cols[k], pattern.n_cols);
  for (int64_t k = count; k < wanted; ++k) block.sources[k] = 0;
}

// Returns how many of the weights are zero.
JF_APART int64_t ListWeights(const Pattern pattern, const Block block, const float* values,
                           int64_t heads) {
  if (pattern.order && pattern.nnz * heads * int64_t{sizeof(float)} > kPrefetchAboveBytes) {
    for (int64_t k = 0; k < block.n_entries; ++k) {
      const int64_t entry = block.first_entry + k;
      const int64_t ahead = std::min(entry + 2 * kMaxLookahead, pattern.nnz - 1);
      __builtin_prefetch(values + pattern.Position(ahead) * heads);
      block.weights[k] = values[pattern.Position(entry) * heads];
    }
  } else if (pattern.order || heads > 1) {
    for (int64_t k = 0; k < block.n_entries; ++k) {
      block.weights[k] = values[pattern.Position(block.first_entry + k) * heads];
    }
  } else {
    std::copy_n(values + block.first_entry, block.n_entries, block.weights);
  }
  int32_t zeros = 0;
  for (int64_t k = 0; k < block.n_entries; ++k) zeros += block.weights[k] == 0;
  return zeros;
}

// Closes up the lists over the zeros, in place.
JF_APART void Compact(const Block block) {
  // Four are read before any is written: a processor may hold loads back behind a store whose
  // address it does not know yet.
  constexpr int kGroup = 4;
  std::fill_n(block.weights + block.n_entries, kGroup, 0.0f);
  int64_t count = 0;
  for (int64_t first = 0; first <= block.n_entries; first += kGroup) {
    uint32_t weights[kGroup], sources[kGroup];
    JF_UNROLL for (int k = 0; k < kGroup; ++k) {
      __builtin_memcpy(weights + k, block.weights + first + k, sizeof(float));
      sources[k] = block.sources[first + k];
    }
    JF_UNROLL for (int k = 0; k < kGroup; ++k) {
      __builtin_memcpy(block.weights + count, weights + k, sizeof(float));
      block.sources[count] = sources[k];
      block.kept[first + k] = count;
      count += (weights[k] << 1) != 0;
    }
  }
  __builtin_memmove(block.sources + count, block.sources + block.n_entries,
                    kMaxLookahead * sizeof(uint32_t));
}
