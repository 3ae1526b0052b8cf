// Draws from torch's CPU generator, MT19937 (Matsumoto and Nishimura, 1998), for one run or for each
// member of a sweep. `rng/mersenne.py` has the operation.

#include <immintrin.h>

#include <numeric>

namespace twister {

constexpr int N = 624, M = 397;

// What `Generator.get_state` gives.
struct State {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words that remain.
  uint64_t next, words[N];
  double unused, normal, unused_too;  // Normal draws come in pairs, and the second waits here.
  int64_t has_normal, for_single_precision;
};

// Eight words. The functions below serve for these and for a single one.
using Words = uint32_t __attribute__((vector_size(32)));

template <typename Word>
Word twisted(Word word, Word neighbour, Word far) {
  return far ^ (((word & 0x80000000u) | (neighbour & 0x7FFFFFFFu)) >> 1) ^ (-(neighbour & 1u) & 0x9908B0DFu);
}

template <typename Word>
void twist(uint32_t* word, const uint32_t* neighbour, const uint32_t* far) {
  Word a, b, c;
  std::memcpy(&a, word, sizeof a), std::memcpy(&b, neighbour, sizeof a), std::memcpy(&c, far, sizeof a);
  a = twisted(a, b, c);
  std::memcpy(word, &a, sizeof a);
}

inline void renew(uint32_t* w) {
  int i = 0;
  for (; i + 8 <= N - M; i += 8) twist<Words>(w + i, w + i + 1, w + i + M);
  for (; i < N - M; i++) twist<uint32_t>(w + i, w + i + 1, w + i + M);
  for (; i + 8 < N; i += 8) twist<Words>(w + i, w + i + 1, w + i + M - N);
  for (; i < N; i++) twist<uint32_t>(w + i, w + (i + 1) % N, w + i + M - N);
}

template <typename Word>
Word tempered(Word y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9D2C5680u;
  y ^= (y << 15) & 0xEFC60000u;
  return y ^ (y >> 18);
}

constexpr uint32_t HIGH = 0x1FFFFF;  // The bits that count in the first of an entry's two words.

// Eight entries from sixteen words. The first of each pair decides, unless it equals the limit's.
inline bool draw_eight(const uint32_t* w, uint32_t limit, uint8_t* mask) {
  const __m256 pairs = _mm256_shuffle_ps(_mm256_loadu_ps((const float*)w),
                                         _mm256_loadu_ps((const float*)w + 8), 0b10001000);
  const Words firsts = (Words)_mm256_permute4x64_pd((__m256d)pairs, 0b11011000);
  const __m256i high = (__m256i)(tempered(firsts) & HIGH), bound = _mm256_set1_epi32(limit);
  const __m256i bits = _mm256_srli_epi32(_mm256_cmpgt_epi32(bound, high), 31);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  _mm_storel_epi64((__m128i*)mask, _mm_packs_epi16(shorts, shorts));
  return !_mm256_movemask_epi8(_mm256_cmpeq_epi32(bound, high));
}

// As `seed_for` in `step/rng.py`.
inline uint64_t seed_for(uint64_t rng, uint64_t step, uint64_t stream) {
  const auto scramble = [](uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  };
  return scramble(scramble(rng) + stream) + step * 0x9E3779B97F4A7C15;
}

constexpr int MEMBERS = 32;
using Lanes = Words[MEMBERS / 8];  // A word of each member.

// The first `count` words after seeding, which need only a part of the state. At most N - M.
// Seeding is one long chain of products, and those of several members run side by side.
template <int VECTORS>
void first_words(const Lanes& seeds, int count, Lanes* words) {
  Words x[VECTORS], low[N - M + 1][VECTORS];
  std::copy_n(seeds, VECTORS, x);
  const auto advance = [&](uint32_t i) {
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) x[v] = 1812433253u * (x[v] ^ (x[v] >> 30)) + (i + 1);
  };
  int i = 0;
  for (; i <= count; advance(i++)) std::copy_n(x, VECTORS, low[i]);
  for (; i < M; i++) advance(i);
  for (int k = 0; k < count; k++, advance(i++)) {
    for (int v = 0; v < VECTORS; v++) words[k][v] = tempered(twisted(low[k][v], low[k + 1][v], x[v]));
  }
}

struct Waiting {
  bool has_normal = false;
  double normal = 0;
};

// One member's generator, among the `first_words`.
struct Lane : Waiting {
  const uint32_t* next;

  uint32_t word() { return next += MEMBERS, next[-MEMBERS]; }
  int64_t by_eights(uint32_t, uint8_t*, int64_t) { return 0; }
};

// A generator with all its state.
struct Whole : Waiting {
  uint64_t seed;
  int64_t left = 1, next = 0;
  alignas(32) uint32_t words[N];

  explicit Whole(uint64_t seed) : seed(seed) {
    uint32_t x = seed;
    for (int i = 0; i < N; x = 1812433253u * (x ^ (x >> 30)) + ++i) words[i] = x;
  }
  explicit Whole(const State& s) : Waiting{bool(s.has_normal & 1), s.normal}, seed(s.seed), left(s.left), next(s.next) {
    std::copy_n(s.words, N, words);
  }
  void store(State& s) const {
    s.seed = seed, s.left = left, s.is_seeded = 1, s.next = next;
    std::copy_n(words, N, s.words);
    s.unused = s.unused_too = 0, s.normal = has_normal ? normal : 0;
    s.has_normal = has_normal, s.for_single_precision = 0;
  }
  uint32_t word() {
    if (--left == 0) renew(words), left = N, next = 0;
    return tempered(words[next++]);
  }
  // As many entries of a mask as are quick to draw.
  int64_t by_eights(uint32_t limit, uint8_t* mask, int64_t count) {
    const uint32_t* from = words + next;
    const int64_t most = std::min(count, (left - 1) / 2);
    int64_t done = 0;
    while (done + 8 <= most && draw_eight(from + 2 * done, limit, mask + done)) done += 8;
    left -= 2 * done, next += 2 * done;
    return done;
  }
};

enum Kind : int64_t { BERNOULLI, UNIFORM, NORMAL, EXPONENTIAL, CHOICE, INTEGERS, PERMUTATION };

struct Draw {
  Kind kind;
  int64_t is_double;
  double first, second;
  int64_t count;

  int64_t most_words() const {
    if (kind == NORMAL) return count < 16 ? 2 * count + 2 : (count + 16) << is_double;
    return kind == UNIFORM ? count << is_double : kind >= INTEGERS ? count : 2 * count;
  }
};

template <typename Generator>
int64_t bits53(Generator& g) {
  const int64_t high = g.word() & HIGH;
  return high << 32 | g.word();
}

template <typename T, typename Generator>
T uniform(Generator& g) {
  if constexpr (std::is_same_v<T, float>) return (g.word() & 0xFFFFFF) * 0x1p-24f;
  return bits53(g) * 0x1p-53;
}

// Box and Muller's transform. torch pairs neighbours in a small tensor, and else entries 8 apart.
template <typename T, typename Generator>
void normal(Generator& g, int64_t count, double mean, double deviation, T* out) {
  for (int64_t i = 0; count < 16 && i < count; i++) {
    double value = g.normal;
    if ((g.has_normal = !g.has_normal)) {
      const double angle = 2 * M_PI * uniform<double>(g);
      const double radius = std::sqrt(-2 * std::log1p(-uniform<double>(g)));
      value = radius * std::cos(angle), g.normal = radius * std::sin(angle);
    }
    out[i] = std::fma(value, deviation, mean);
  }
  if (count < 16) return;
  const auto transform = [&](T* x) {
    for (int j = 0; j < 8; j += LANES<T>) {
      const int n = std::min<int>(8, LANES<T>);
      const auto radius = (Vec<T>(-2) * (Vec<T>(1) - Vec<T>::loadu(x + j, n)).log()).sqrt();
      const auto angle = Vec<T>(2 * M_PI) * Vec<T>::loadu(x + j + 8, n);
      at::vec::fmadd(radius * angle.cos(), Vec<T>(deviation), Vec<T>(mean)).store(x + j, n);
      at::vec::fmadd(radius * angle.sin(), Vec<T>(deviation), Vec<T>(mean)).store(x + j + 8, n);
    }
  };
  std::generate_n(out, count, [&] { return uniform<T>(g); });
  for (int64_t i = 0; i + 16 <= count; i += 16) transform(out + i);
  if (count % 16 == 0) return;
  std::generate_n(out + count - 16, 16, [&] { return uniform<T>(g); });
  transform(out + count - 16);
}

// In each row, the entry whose exponential clock rings first.
template <typename T, typename Generator>
void choose(Generator& g, int64_t count, int64_t width, const T* weights, int64_t* out) {
  for (const T* row = weights; row < weights + count; row += width, out++) {
    T best = 0;
    bool is_valid = true;
    for (int64_t i = 0; i < width; i++) {
      const T score = row[i] / T(-std::log1p(-uniform<double>(g)));
      is_valid &= row[i] >= 0 && std::isfinite(row[i]);
      if (score > best) best = score, *out = i;
    }
    if (!is_valid) throw std::runtime_error("multinomial got a weight that is inf, nan or below 0");
    if (best == 0) throw std::runtime_error("multinomial got weights that are all 0");
  }
}

template <typename T, typename Generator>
void fill(Generator& g, const Draw& d, int64_t width, const void* weights, void* out) {
  T* floats = static_cast<T*>(out);
  int64_t* integers = static_cast<int64_t*>(out);
  if (d.kind == BERNOULLI) {
    uint8_t* mask = static_cast<uint8_t*>(out);
    const int64_t limit = std::ceil(d.first * 0x1p53);
    for (int64_t done = 0; done < d.count;) {
      done += g.by_eights(limit >> 32, mask + done, d.count - done);
      if (done < d.count) mask[done++] = bits53(g) < limit;
    }
  } else if (d.kind == UNIFORM) {
    const T low = d.first, high = d.second;
    for (int64_t i = 0; i < d.count; i++) {
      const T value = std::fma(uniform<T>(g), high - low, low);
      floats[i] = value == high ? low : value;
    }
  } else if (d.kind == NORMAL) {
    normal(g, d.count, d.first, d.second, floats);
  } else if (d.kind == CHOICE && weights) {
    choose(g, d.count, width, static_cast<const T*>(weights), integers);
  } else if (d.kind == CHOICE) {
    for (int64_t i = 0; i < d.count; i++) bits53(g);
  } else if (d.kind == EXPONENTIAL) {
    for (int64_t i = 0; i < d.count; i++) floats[i] = -1 / d.second * std::log1p(-uniform<double>(g));
  } else if (d.kind == INTEGERS) {
    const uint32_t range = d.second - d.first;
    for (int64_t i = 0; i < d.count; i++) integers[i] = int64_t(d.first) + g.word() % range;
  } else {
    std::iota(integers, integers + d.count, 0);
    for (int64_t i = 0; i + 1 < d.count; i++) std::swap(integers[i], integers[i + g.word() % uint32_t(d.count - i)]);
  }
}

}  // namespace twister

// Starts each member from its key or its state, and makes the draws. Only the last one is kept.
extern "C" void sample(const int64_t* arguments) {
  using namespace twister;
  struct Number {
    const int64_t* data;
    int64_t stride;

    int64_t operator[](int64_t member) const { return data[member * stride]; }
  };
  struct Arguments {
    int64_t members;
    Number rng, step, stream;
    State *before, *after;
    char *weights, *out;
    int64_t width, draws;
  };
  const auto a = unpack<Arguments>(arguments);
  const auto draw_at = [&](int64_t i) { return unpack<Draw>(arguments + (sizeof a + i * sizeof(Draw)) / 8); };
  const Draw last = draw_at(a.draws - 1);
  const int64_t floats = last.count * (4 << last.is_double);
  const int64_t bytes = last.kind == BERNOULLI ? last.count
                        : last.kind == CHOICE  ? last.count / std::max<int64_t>(a.width, 1) * 8
                        : last.kind > CHOICE   ? last.count * 8 : floats;
  int64_t words = 0;
  for (int64_t i = 0; i < a.draws; i++) words += draw_at(i).most_words();
  void* discarded = scratch<double, Draw>(words - last.most_words());

  const auto seed_of = [&](int64_t m) { return seed_for(a.rng[m], a.step[m], a.stream[m]); };
  const auto run = [&](auto& generator, int64_t member) {
    for (int64_t i = 0; i < a.draws; i++) {
      const Draw d = draw_at(i);
      const bool is_last = i + 1 == a.draws;
      const void* weights = is_last && a.weights ? a.weights + member * floats : nullptr;
      void* out = is_last ? a.out + member * bytes : discarded;
      if (d.is_double) fill<double>(generator, d, a.width, weights, out);
      else fill<float>(generator, d, a.width, weights, out);
    }
  };
  if (a.before || a.after || words > N - M) {
    for (int64_t member = 0; member < a.members; member++) {
      Whole generator = a.before ? Whole(a.before[member]) : Whole(seed_of(member));
      run(generator, member);
      if (a.after) generator.store(a.after[member]);
    }
    return;
  }
  for (int64_t first = 0; first < a.members; first += MEMBERS) {
    const int lanes = std::min<int64_t>(MEMBERS, a.members - first);
    Lanes seeds{}, table[N - M];
    for (int lane = 0; lane < lanes; lane++) seeds[lane / 8][lane % 8] = seed_of(first + lane);
    (lanes > 8 ? first_words<MEMBERS / 8> : first_words<1>)(seeds, words, table);
    for (int lane = 0; lane < lanes; lane++) {
      Lane generator{{}, reinterpret_cast<const uint32_t*>(table) + lane};
      run(generator, first + lane);
    }
  }
}
