// One dot product an entry and head. Included once for each instruction set.
//
// Four entries go together, so that they share the shuffles that sum across lanes.

template <class T, int L, bool kOneVector>
void DotEntries(const Dots<T> p, int64_t begin, int64_t end) {
  const int64_t width = kOneVector ? L : p.width, stride = p.heads * width;
  const int64_t whole = width / L * L;
  const bool prefetch = p.n_cols * stride * int64_t{sizeof(T)} > kPrefetchAboveBytes;
  // The last vector overlaps the one before it, and counts only its new lanes.
  Bits<L> is_new = {};
  for (int lane = 0; lane < L; ++lane) is_new[lane] = lane >= L - (width - whole) ? ~0u : 0u;

  for (int64_t first = begin; first < end; first += 4) {
    const T *a[4], *b[4], *ahead[4];
    float* out[4];
    JF_UNROLL for (int k = 0; k < 4; ++k) {
      const int64_t entry = std::min(first + k, end - 1);
      a[k] = p.a + Clamped(p.rows[entry], p.n_rows) * stride;
      b[k] = p.b + Clamped(p.cols[entry], p.n_cols) * stride;
      ahead[k] = p.b + Clamped(p.cols[std::min(entry + 8, end - 1)], p.n_cols) * stride;
      out[k] = p.out + entry * p.heads;
    }
    for (int64_t head = 0; head < p.heads; ++head) {
      const int64_t start = head * width;
      Vec<L> sums[4];
      JF_UNROLL for (int k = 0; k < 4; ++k) {
        if (prefetch) __builtin_prefetch(ahead[k] + start);
        sums[k] = Load<L>(a[k] + start) * Load<L>(b[k] + start);
      }
      for (int64_t at = start + L; at < start + whole; at += L) {
        JF_UNROLL for (int k = 0; k < 4; ++k) {
          if (prefetch) __builtin_prefetch(ahead[k] + at);
          sums[k] += Load<L>(a[k] + at) * Load<L>(b[k] + at);
        }
      }
      if (whole < width) {
        const int64_t at = start + width - L;
        JF_UNROLL for (int k = 0; k < 4; ++k) {
          sums[k] += Select<L>(is_new, Load<L>(a[k] + at) * Load<L>(b[k] + at), Vec<L>{});
        }
      }
      const Vec<4> dots = SumEach(FoldToFour<L>(sums[0]), FoldToFour<L>(sums[1]),
                                  FoldToFour<L>(sums[2]), FoldToFour<L>(sums[3]));
      JF_UNROLL for (int k = 0; k < 4; ++k) out[k][head] = dots[k];
    }
  }
}

template <class T, int L = kLanes>
void Run(const Dots<T>& p, int64_t begin, int64_t end) {
  if constexpr (L > 1) {
    if (p.width < L) return Run<T, L / 2>(p, begin, end);
  }
  p.width == L ? DotEntries<T, L, true>(p, begin, end) : DotEntries<T, L, false>(p, begin, end);
}
