// out = softmax(scale * q k' + mask) v, with one query in each vector lane.
//
// Order:    a score is one running sum over the head dimension. The largest visible score is found first. The
//           weights, and the weights times v, are then each one running sum over the keys, in which a masked key
//           adds an exact zero. So it cannot matter where the visible keys lie.
// Rounding: once, to the output type, after the division.
// Free:     which queries share a panel, the vector width and the threads.
#include "cpu.h"

namespace {

constexpr int64_t BLOCK_KEYS = 96;

struct Problem : Call {
  const Tensor &out, &lse;
};

// The queries of one panel: consecutive (position, head) pairs among the heads that share a key head.
template <class T, class S>
class Queries {
  static constexpr int64_t W = WIDTH<T>, N = LANES<T>;
  const Problem& p;
  const int64_t group = p.q.size[1] / p.k.size[1], dim = p.q.size[3], value_dim = p.v.size[3];
  int64_t batch, key_head, row, rows, first = 0, end = 0;
  T *queries, *sums, *spare, *weights, denominators[W], row_max[W];

  int64_t position(int64_t lane) const { return (row + lane) / group; }
  int64_t head(int64_t lane) const { return key_head * group + (row + lane) % group; }
  static int64_t padded(int64_t size) { return ceil_div(size, N) * N; }

  // panel[i][lane] = start(lane)[i * stride] for i < count.
  template <class Start>
  void gather(T* panel, Start start, int64_t stride, int64_t count) const {
    for (int64_t lane = 0; lane < W; lane += N) {
      decltype(start(0)) starts[N];
      for (int i = 0; i < N; i++) starts[i] = start(std::min(lane + i, rows - 1));
      for (int64_t at = 0; at < count; at += N) {
        Vector<T> block[N];
        UNROLL for (int i = 0; i < N; i++) block[i] = widen<T>(starts[i] + at * stride, stride, count - at);
        transpose<T>(block);
        UNROLL for (int i = 0; i < N; i++) store(panel + (at + i) * W + lane, block[i]);
      }
    }
  }

  // Leaves the additive mask in `weights`, and the keys that any query sees in [first, end).
  void read_mask() {
    end = p.causal ? std::min(p.k.size[2], position(rows - 1) + 1) : p.k.size[2];
    if (!p.mask.data) {
      std::fill(weights, weights + end * W, T(0));
      for (int64_t lane = 0; p.causal && lane < rows; lane++) {
        for (int64_t key = position(lane) + 1; key < end; key++) weights[key * W + lane] = -INFINITY;
      }
      return;
    }
    auto read = [&](auto storage) {
      auto start = [&](int64_t lane) { return p.mask.at<decltype(storage)>(batch, head(lane), position(lane)); };
      gather(weights, start, p.mask.stride[3], end);
    };
    with_mask_storage<T>(p.mask, read);
    auto unseen = [&](int64_t key) {
      return std::all_of(weights + key * W, weights + key * W + rows, [&](T bias) { return bias <= T(p.masked); });
    };
    while (first < end && unseen(first)) first++;
    while (first < end && unseen(end - 1)) end--;
  }

  // Turns the mask in `weights` into scores, and those into weights that are not yet divided by `denominators`.
  void weigh() {
    gather(queries, [&](int64_t lane) { return p.q.at<S>(batch, head(lane), position(lane)); }, p.q.stride[3], dim);
    const auto hidden = splat<T>(-INFINITY), scale = splat<T>(p.scale);
    Vector<T> maxima[PANEL_VECTORS];
    std::fill_n(maxima, PANEL_VECTORS, hidden);
    for (int64_t key = first; key < end; key += BLOCK_KEYS) {
      int64_t count = std::min(BLOCK_KEYS, end - key);
      auto keys = as_scalars(spare, p.k.at<S>(batch, key_head, key), p.k.stride[2], p.k.stride[3], count, dim);
      k_loop(sums, keys, queries, count, dim, false);
      for (int64_t at = 0; at < count * W; at += W) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
          auto bias = load<T>(weights + key * W + at + v * N);
          auto score = bias <= T(p.masked) ? hidden : fused(load<T>(sums + at + v * N), scale, bias);
          maxima[v] = score > maxima[v] ? score : maxima[v];
          store(weights + key * W + at + v * N, score);
        }
      }
    }
    for (int64_t lane = 0; lane < rows; lane += N) {
      Vector<T> denominator = {};
      for (T* at = weights + first * W + lane; at < weights + end * W; at += W) {
        auto score = load<T>(at);
        auto weight = score == hidden ? splat<T>(-0.0) : exp_negative(score - maxima[lane / N]);
        denominator += weight;
        store(at, weight);
      }
      store(denominators + lane, denominator);
      store(row_max + lane, maxima[lane / N]);
    }
  }

  void drop_weights() {
    for (int64_t lane = 0; lane < rows; lane += N) {
      Words<T> seeds = {};
      for (int64_t i = lane; i < std::min(lane + N, rows); i++) {
        seeds[i - lane] = *p.seeds.at<uint32_t>(0, batch, position(i), head(i));
      }
      for (int64_t key = first; key < end; key++) {
        T* at = weights + key * W + lane;
        store(at, load<T>(at) * kept<T>(seeds, Words<T>{} + uint32_t(key), p.threshold));
      }
    }
  }

  void write_lse() const {
    for (int64_t i = 0; i < rows; i++) {
      *p.lse.at<T>(0, batch, position(i), head(i)) = denominators[i] == 0 ? INFINITY : row_max[i] + std::log(denominators[i]);
    }
  }

  void sum_values() {
    std::fill(sums, sums + padded(value_dim) * W, T(0));
    for (int64_t key = first; key < end; key += BLOCK_KEYS) {
      int64_t count = std::min(BLOCK_KEYS, end - key);
      auto values = as_scalars(spare, p.v.at<S>(batch, key_head, key), p.v.stride[2], p.v.stride[3], count, value_dim);
      k_loop(sums, Scalars<T>{values.data, 1, values.row_stride}, weights + key * W, value_dim, count, true);
    }
  }

  // 0 times inf or NaN is NaN. This is the same sum without the masked keys, whose weight is -0.
  Vector<T> sum_visible_values(int64_t lane, int64_t column) const {
    Vector<T> sum = {};
    for (int64_t key = first; key < end; key++) {
      T weight = weights[key * W + lane];
      if (weight == 0 && std::signbit(weight)) continue;
      auto value = widen<T>(p.v.at<S>(batch, key_head, key, column), p.v.stride[3], value_dim - column);
      sum = fused(value, splat(weight), sum);
    }
    return sum;
  }

  void write() const {
    for (int64_t lane = 0; lane < rows; lane += N) {
      for (int64_t column = 0; column < value_dim; column += N) {
        Vector<T> block[N], spoiled = {};
        UNROLL for (int i = 0; i < N; i++) block[i] = load<T>(sums + (column + i) * W + lane);
        UNROLL for (int i = 0; i < N; i++) spoiled = block[i] == block[i] ? spoiled : splat<T>(1);
        transpose<T>(block);
        for (int64_t i = lane; i < std::min(lane + N, rows); i++) {
          auto sum = spoiled[i - lane] ? sum_visible_values(i, column) : block[i - lane];
          auto result = denominators[i] == 0 ? Vector<T>{} : sum / denominators[i] + T(0);
          narrow_into<T>(p.out.at<S>(batch, position(i), head(i), column), result, value_dim - column);
        }
      }
    }
  }

 public:
  static int64_t widest(const Problem& p) { return padded(std::max({p.q.size[3], p.v.size[3], BLOCK_KEYS})); }
  static int64_t scratch_size(const Problem& p) { return widest(p) * (2 * W + BLOCK_KEYS) + padded(p.k.size[2]) * W; }

  Queries(const Problem& p, T* scratch, int64_t batch, int64_t key_head, int64_t row)
      : p(p), batch(batch), key_head(key_head), row(row), rows(std::min(W, p.q.size[2] * group - row)) {
    queries = scratch;
    sums = queries + widest(p) * W;
    spare = sums + widest(p) * W;
    weights = spare + widest(p) * BLOCK_KEYS;
  }

  void attend() {
    read_mask();
    weigh();
    if (p.seeds.data) drop_weights();
    sum_values();
    write();
    if (p.lse.data) write_lse();
  }
};

template <class T, class S>
bool attend(const Problem& p, int64_t threads) {
  int64_t key_heads = p.k.size[1], panels = ceil_div(p.q.size[2] * (p.q.size[1] / key_heads), WIDTH<T>);
  int64_t tasks = p.q.size[0] * key_heads * panels;
  return for_each_task<T>(tasks, threads, Queries<T, S>::scratch_size(p), [&](int64_t task, T* scratch) {
    int64_t pair = task / panels;
    Queries<T, S>(p, scratch, pair / key_heads, pair % key_heads, task % panels * WIDTH<T>).attend();
  });
}

}  // namespace

// After the call's tensors come out and lse. Returns false if memory ran out.
extern "C" bool run(const Tensor* t, int64_t threads, bool causal, double scale, double masked, uint32_t threshold) {
  const Tensor* more = t + Call::TENSORS;
  Problem p = {{t[0], t[1], t[2], t[3], t[4], causal, scale, masked, threshold}, more[0], more[1]};
  return with_types(p.q.dtype, [&](auto wide, auto stored) { return attend<decltype(wide), decltype(stored)>(p, threads); });
}
