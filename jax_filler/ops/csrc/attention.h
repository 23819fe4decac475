// GAT's softmax over each row and its gradient, with L heads to a vector. Included once for each
// instruction set.

template <int L>
JF_INLINE Vec<L> Slopes(Vec<L> score, float slope) {
  return Select<L>(score > Vec<L>{}, Splat<L>(1), Splat<L>(slope));
}

template <int L>
JF_INLINE Vec<L> Weights(const Attention& p, int64_t entry, int64_t head) {
  return p.weights_per_head ? Load<L>(p.weights + entry * p.scores.heads + head)
                            : Splat<L>(p.weights[entry]);
}

template <int L>
void RunHeads(const Attention p, int64_t head, int64_t row, int64_t end_row) {
  const int64_t heads = p.scores.heads;
  const Vec<L> zero = {}, lowest = Splat<L>(-__builtin_inff());
  float* alpha = p.alpha + head;
  for (; row < end_row; ++row) {
    const int64_t begin = p.pattern.Start(row), end = p.pattern.Start(row + 1);
    const Vec<L> own = Load<L>(p.scores.by_row + row * heads + head);
    Vec<L> peak = lowest, total = zero;
    for (int64_t e = begin; e < end; ++e) {
      const Vec<L> score = own + Load<L>(p.scores.by_col + p.pattern.Col(e) * heads + head);
      const Vec<L> logit = Select<L>(Weights<L>(p, e, head) > zero,
                                     score * Slopes<L>(score, p.scores.slope), lowest);
      peak = Select<L>(logit > peak, logit, peak);
      Store<L>(alpha + e * heads, logit);
    }
    peak = Select<L>(peak == lowest, zero, peak);
    for (int64_t e = begin; e < end; ++e) {
      const Vec<L> share =
          Weights<L>(p, e, head) * ExpOfNegative<L>(Load<L>(alpha + e * heads) - peak);
      total += share;
      Store<L>(alpha + e * heads, share);
    }
    const Vec<L> scale = Select<L>(total == zero, zero, 1.0f / total);
    for (int64_t e = begin; e < end; ++e) {
      Store<L>(alpha + e * heads, scale * Load<L>(alpha + e * heads));
    }
  }
}

template <int L>
void RunHeads(const AttentionGradient p, int64_t head, int64_t row, int64_t end_row) {
  const int64_t heads = p.scores.heads;
  for (; row < end_row; ++row) {
    const int64_t begin = p.pattern.Start(row), end = p.pattern.Start(row + 1);
    const Vec<L> own = Load<L>(p.scores.by_row + row * heads + head);
    Vec<L> mean = {}, total = {};
    for (int64_t e = begin; e < end; ++e) {
      mean += Load<L>(p.alpha + e * heads + head) * Load<L>(p.d_alpha + e * heads + head);
    }
    for (int64_t e = begin; e < end; ++e) {
      const int64_t at = e * heads + head;
      const Vec<L> score = own + Load<L>(p.scores.by_col + p.pattern.Col(e) * heads + head);
      const Vec<L> d_score = Load<L>(p.alpha + at) * (Load<L>(p.d_alpha + at) - mean) *
                             Slopes<L>(score, p.scores.slope);
      total += d_score;
      Store<L>(p.d_entries + at, d_score);
    }
    Store<L>(p.d_rows + row * heads + head, total);
  }
}

template <int L>
void RunHeads(const RowSums p, int64_t head, int64_t row, int64_t end_row) {
  for (; row < end_row; ++row) {
    const int64_t end = p.pattern.Start(row + 1);
    Vec<L> total = {};
    for (int64_t e = p.pattern.Start(row); e < end; ++e) {
      total += Load<L>(p.values + p.pattern.Position(e) * p.heads + head);
    }
    Store<L>(p.out + row * p.heads + head, total);
  }
}

// Covers the heads from `head` on with ever narrower vectors.
template <int L, class Problem>
void RunAllHeads(const Problem& p, int64_t head, int64_t heads, int64_t row, int64_t end_row) {
  for (; head + L <= heads; head += L) RunHeads<L>(p, head, row, end_row);
  if constexpr (L > 1) RunAllHeads<L / 2>(p, head, heads, row, end_row);
}

// A few rows at a time, so that their entries stay in cache from one vector of heads to the next.
template <class Problem>
void RunByHeads(const Problem& p, int64_t heads, int64_t row, int64_t end_row) {
  constexpr int64_t kRows = 32;
  for (; row < end_row; row += kRows) {
    RunAllHeads<kLanes>(p, 0, heads, row, std::min(row + kRows, end_row));
  }
}

inline void Run(const Attention& p, int64_t row, int64_t end_row) {
  RunByHeads(p, p.scores.heads, row, end_row);
}

inline void Run(const AttentionGradient& p, int64_t row, int64_t end_row) {
  RunByHeads(p, p.scores.heads, row, end_row);
}

inline void Run(const RowSums& p, int64_t row, int64_t end_row) {
  RunByHeads(p, p.heads, row, end_row);
}
