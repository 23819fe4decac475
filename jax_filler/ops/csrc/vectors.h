// Vectors of L floats on the compiler's vector extension, which serves x86 and Arm alike.
// Included once for each instruction set, inside its namespace, where kLanes is the widest L.

#define JF_INLINE inline __attribute__((always_inline))
// Keeps a hot loop out of its caller, whose variables would crowd its registers.
#define JF_APART static __attribute__((noinline))
#define JF_UNROLL _Pragma("GCC unroll 16")

// One or two floats ride in a vector of four, since compilers handle shorter ones badly.
template <class T, int L>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * (L < 4 ? 4 : L))));
};
template <int L>
using Vec = typename VectorOf<float, L>::type;
template <int L>
using Bits = typename VectorOf<uint32_t, L>::type;
template <int L>
using HalfBits = typename VectorOf<uint16_t, L>::type;

template <int L>
JF_INLINE Vec<L> Splat(float value) {
  return value - Vec<L>{};
}

// `mask ? yes : no` in each lane, for the result of a comparison.
template <int L, class Mask>
JF_INLINE Vec<L> Select(Mask mask, Vec<L> yes, Vec<L> no) {
  return (Vec<L>)(((Bits<L>)mask & (Bits<L>)yes) | (~(Bits<L>)mask & (Bits<L>)no));
}

template <int L>
JF_INLINE Vec<L> Load(const float* from) {
  if constexpr (L == 1) {
    return Vec<L>{*from, 0, 0, 0};
  } else if constexpr (L == 2) {
    typedef uint64_t Pairs __attribute__((vector_size(16)));
    uint64_t pair;
    __builtin_memcpy(&pair, from, sizeof pair);
    return (Vec<L>)Pairs{pair, 0};
  } else {
    Vec<L> vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
  }
}

template <int L>
JF_INLINE Vec<L> Load(const Bf16* from) {
  if constexpr (L < 4) {
    return (Vec<L>)(Bits<L>{from[0].bits, from[L - 1].bits * (L - 1u), 0, 0} << 16);
  } else {
    HalfBits<L> halves;
    __builtin_memcpy(&halves, from, sizeof halves);
#ifdef __x86_64__
    // GCC would widen each half of the vector by itself.
    if constexpr (L == 8) return (Vec<L>)((Bits<L>)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
    if constexpr (L == 16) return (Vec<L>)((Bits<L>)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#endif
    return (Vec<L>)(__builtin_convertvector(halves, Bits<L>) << 16);
  }
}

template <int L>
JF_INLINE void Store(float* to, Vec<L> vector) {
  __builtin_memcpy(to, &vector, L * sizeof(float));
}

// Rounds to nearest, ties to even.
template <int L>
JF_INLINE void Store(Bf16* to, Vec<L> vector) {
  Bits<L> bits = (Bits<L>)vector;
  bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  bits |= (Bits<L>)(vector != vector);  // Rounding must not turn a NaN into a number.
  HalfBits<L> halves = __builtin_convertvector(bits, HalfBits<L>);
  __builtin_memcpy(to, &halves, L * sizeof(Bf16));
}

// Adds the halves of a vector until four lanes are left.
template <int L>
JF_INLINE Vec<4> FoldToFour(Vec<L> vector) {
  if constexpr (L <= 4) {
    return vector;
  } else {
    Vec<L / 2> low, high;
    __builtin_memcpy(&low, &vector, sizeof low);
    __builtin_memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof low, sizeof high);
    return FoldToFour<L / 2>(low + high);
  }
}

template <int I, int J, int K, int M>
JF_INLINE Vec<4> Shuffle(Vec<4> a, Vec<4> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I, J, K, M);
#else
  return __builtin_shuffle(a, b, Bits<4>{I, J, K, M});
#endif
}

// The sums of four vectors, one a lane.
JF_INLINE Vec<4> SumEach(Vec<4> a, Vec<4> b, Vec<4> c, Vec<4> d) {
  Vec<4> ab = Shuffle<0, 4, 1, 5>(a, b) + Shuffle<2, 6, 3, 7>(a, b);
  Vec<4> cd = Shuffle<0, 4, 1, 5>(c, d) + Shuffle<2, 6, 3, 7>(c, d);
  return Shuffle<0, 1, 4, 5>(ab, cd) + Shuffle<2, 3, 6, 7>(ab, cd);
}

// exp(x) for x <= 0 to about 2e-7, as 2^n exp(r) with |r| <= ln(2) / 2. NaN stays NaN.
template <int L>
JF_INLINE Vec<L> ExpOfNegative(Vec<L> x) {
  constexpr float kRound = 12582912.0f;  // Adding 1.5 * 2^23 leaves n in the lowest bits.
  Vec<L> shifted = x * 1.44269504f + kRound;
  Vec<L> n = shifted - kRound;
  Vec<L> r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2), as an exact part and a rest.
  Vec<L> square = r * r;
  Vec<L> high = (1.0f / 24 + r * (1.0f / 120)) + square * (1.0f / 720 + r * (1.0f / 5040));
  Vec<L> series = (1.0f + r) + square * ((0.5f + r * (1.0f / 6)) + square * high);
  Vec<L> power = (Vec<L>)(((Bits<L>)shifted + 127) << 23);
  return Select<L>(x < Splat<L>(-87.0f), Vec<L>{}, series * power);
}

template <int kCount, class T>
JF_INLINE void Prefetch(const T* from) {
  const char* bytes = reinterpret_cast<const char*>(from);
  constexpr int kSize = kCount * sizeof(T);
  JF_UNROLL for (int at = 0; at < kSize; at += 64) __builtin_prefetch(bytes + at);
  if (kCount > 1) __builtin_prefetch(bytes + kSize - 1);  // Rows need not start on a cache line.
}

// Smaller operands stay in the near caches, where prefetching only costs.
constexpr int64_t kPrefetchAboveBytes = 4 << 20;
