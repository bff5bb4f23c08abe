// The gradients of attention, with one key in each vector lane. The weights are computed again, a block at a time.
//
// Order:    a query's gradient is one running sum over the keys, and a key's or a value's is one over the queries.
//           What is masked, and a query that takes no part, adds an exact zero.
// Rounding: once, to the output type.
// Free:     the blocks, the vector width and the threads.
#include "cpu.h"

namespace {

constexpr int64_t BLOCK_ROWS = 48;

struct Problem : Call {
  const Tensor &of_q, &of_k, &of_v, &of_scores, &gradient, &lse, &projections;
};

// One head of one batch row.
template <class T, class S>
class Head {
  static constexpr int64_t W = WIDTH<T>, N = LANES<T>;
  const Problem& p;
  const int64_t L = p.q.size[2], dim = p.q.size[3], value_dim = p.v.size[3], pitch = pitch_of(p);
  const int64_t batch, head, key_head = head / (p.q.size[1] / p.k.size[1]);
  int64_t key = 0, keys = 0;
  T *queries, *gradients, *of_q;                        // for all queries; the last is a panel for each W columns
  T *k_columns, *v_columns, *k_rows, *of_k, *of_v;      // for one panel of keys
  T *bias, *weights, *of_scores;                        // for one block of queries on it

  static int64_t pitch_of(const Problem& p) { return ceil_div(std::max(p.q.size[3], p.v.size[3]), W) * W; }
  T row_lse(int64_t row) const { return *p.lse.at<T>(0, batch, head, row); }

  // 0 times NaN is NaN, so a query that takes no part is read as zeros.
  void read_rows(T* to, const Tensor& from, int64_t size) const {
    for (int64_t row = 0; row < L; row++) {
      for (int64_t at = 0; at < size; at += N) {
        auto values = widen<T>(from.at<S>(batch, head, row, at), 1, size - at);
        store(to + row * pitch + at, row_lse(row) == INFINITY ? Vector<T>{} : values);
      }
    }
  }

  // A key that is not finite spoils the queries that see it through their scores. The others must not meet it.
  void read_keys() {
    const S *k = p.k.at<S>(batch, key_head, key), *v = p.v.at<S>(batch, key_head, key);
    pack_panel(k_columns, k, 1, p.k.stride[2], dim, keys);
    pack_panel(v_columns, v, 1, p.v.stride[2], value_dim, keys);
    for (int64_t column = 0; column < dim; column += W) {
      T* panel = k_rows + column * W;
      pack_panel(panel, k + column, p.k.stride[2], 1, keys, dim - column);
      std::replace_if(panel, panel + keys * W, [](T value) { return !std::isfinite(value); }, T(0));
    }
  }

  // Leaves the additive mask of a block in `bias`, and returns whether any of it is visible.
  bool read_mask(int64_t first, int64_t rows) {
    bool any = false, is_near = !p.ranges.data;
    for (int64_t row = first; !is_near && row < first + rows; row++) {
      is_near = p.bound(row, 0) < key + keys && p.bound(row, 1) > key;
    }
    if (!is_near) return false;
    for (int64_t row = first; row < first + rows; row++) {
      T* line = bias + (row - first) * W;
      int64_t end = row_lse(row) == INFINITY ? 0 : p.causal ? std::clamp<int64_t>(row + 1 - key, 0, keys) : keys;
      std::fill_n(line, end, T(0));
      if (p.ranges.data) {
        end = std::clamp<int64_t>(p.bound(row, 1) - key, 0, end);
        std::fill_n(line, std::clamp<int64_t>(p.bound(row, 0) - key, 0, end), T(-INFINITY));
      }
      for (int64_t lane = 0; p.mask.data && lane < end; lane += N) {
        with_mask_storage<T>(p.mask, [&](auto storage) {
          auto from = p.mask.at<decltype(storage)>(batch, head, row, key + lane);
          store(line + lane, widen<T>(from, p.mask.stride[3], end - lane));
        });
      }
      std::fill(line + end, line + W, -INFINITY);
      any = any || !std::all_of(line, line + end, [&](T each) { return each <= T(p.masked); });
    }
    return any;
  }

  // Turns scores into weights, and the weights' gradients into those of the scores.
  void differentiate(int64_t first, int64_t rows) {
    Words<T> lanes;
    for (int i = 0; i < N; i++) lanes[i] = key + i;
    for (int64_t row = first; row < first + rows; row++) {
      for (int64_t lane = 0; lane < W; lane += N) {
        int64_t at = (row - first) * W + lane;
        auto keep = splat<T>(1), addend = load<T>(bias + at);
        if (p.seeds.data) {
          keep = kept<T>(Words<T>{} + *p.seeds.at<uint32_t>(0, batch, head, row), lanes + uint32_t(lane), p.threshold);
        }
        auto weight = exp_negative(fused(load<T>(weights + at), splat<T>(p.scale), addend) - row_lse(row));
        auto of_score = weight * (load<T>(of_scores + at) * keep - *p.projections.at<T>(0, batch, head, row));
        of_score = addend <= T(p.masked) ? Vector<T>{} : of_score;
        store(weights + at, addend <= T(p.masked) ? Vector<T>{} : weight * keep);
        store(of_scores + at, of_score);
        if (!p.of_scores.data || lane >= keys) continue;
        with_storage<T>(p.of_scores.dtype, [&](auto storage) {
          narrow_into<T>(p.of_scores.at<decltype(storage)>(batch, head, row, key + lane), of_score + T(0), keys - lane);
        });
      }
    }
  }

  void add_block(int64_t first, int64_t rows) {
    const T *q = queries + first * pitch, *gradient = gradients + first * pitch;
    k_loop(weights, Scalars<T>{q, pitch, 1}, k_columns, rows, dim, false);
    k_loop(of_scores, Scalars<T>{gradient, pitch, 1}, v_columns, rows, value_dim, false);
    differentiate(first, rows);
    k_loop(of_v, Scalars<T>{gradient, 1, pitch}, weights, value_dim, rows, true);
    k_loop(of_k, Scalars<T>{q, 1, pitch}, of_scores, dim, rows, true);
    for (int64_t column = 0; column < dim; column += W) {
      k_loop(of_q + column * L + first * W, Scalars<T>{of_scores, W, 1}, k_rows + column * W, rows, keys, true);
    }
  }

  void write_keys(const Tensor& to, const T* sums, int64_t size, T factor) const {
    for (int64_t lane = 0; lane < keys; lane += N) {
      for (int64_t column = 0; column < size; column += N) {
        Vector<T> block[N];
        UNROLL for (int i = 0; i < N; i++) block[i] = load<T>(sums + (column + i) * W + lane) * factor + T(0);
        transpose<T>(block);
        for (int64_t i = lane; i < std::min(lane + N, keys); i++) {
          narrow_into<T>(to.at<S>(batch, key + i, head, column), block[i - lane], size - column);
        }
      }
    }
  }

  void write_queries() const {
    for (int64_t row = 0; row < L; row++) {
      for (int64_t column = 0; column < dim; column += N) {
        auto sum = load<T>(of_q + (column - column % W) * L + row * W + column % W);
        narrow_into<T>(p.of_q.at<S>(batch, row, head, column), sum * T(p.scale) + T(0), dim - column);
      }
    }
  }

 public:
  static int64_t scratch_size(const Problem& p) { return (3 * p.q.size[2] + 5 * W) * pitch_of(p) + 3 * BLOCK_ROWS * W; }

  Head(const Problem& p, T* scratch, int64_t batch, int64_t head) : p(p), batch(batch), head(head) {
    for (T** part : {&queries, &gradients, &of_q}) *part = std::exchange(scratch, scratch + L * pitch);
    for (T** part : {&k_columns, &v_columns, &k_rows, &of_k, &of_v}) *part = std::exchange(scratch, scratch + W * pitch);
    for (T** part : {&bias, &weights, &of_scores}) *part = std::exchange(scratch, scratch + BLOCK_ROWS * W);
  }

  void run() {
    read_rows(queries, p.q, dim);
    read_rows(gradients, p.gradient, value_dim);
    std::fill_n(of_q, L * pitch, T(0));
    for (; key < p.k.size[2]; key += W) {
      keys = std::min(W, p.k.size[2] - key);
      read_keys();
      for (T* sums : {of_k, of_v}) std::fill_n(sums, W * pitch, T(0));
      for (int64_t first = p.causal ? key : 0; first < L; first += BLOCK_ROWS) {
        int64_t rows = std::min(BLOCK_ROWS, L - first);
        if (read_mask(first, rows)) add_block(first, rows);
      }
      write_keys(p.of_k, of_k, dim, p.scale);
      write_keys(p.of_v, of_v, value_dim, 1);
    }
    write_queries();
  }
};

template <class T, class S>
bool differentiate(const Problem& p, int64_t threads) {
  int64_t heads = p.q.size[1];
  return for_each_task<T>(p.q.size[0] * heads, threads, Head<T, S>::scratch_size(p), [&](int64_t task, T* scratch) {
    Head<T, S>(p, scratch, task / heads, task % heads).run();
  });
}

}  // namespace

// After the call's tensors come those of Problem. Returns false if memory ran out.
extern "C" bool run(const Tensor* t, int64_t threads, bool causal, double scale, double masked,
                                   uint32_t threshold) {
  const Tensor* more = t + Call::TENSORS;
  Call call = {t[0], t[1], t[2], t[3], t[4], t[5], causal, scale, masked, threshold};
  Problem p = {call, more[0], more[1], more[2], more[3], more[4], more[5], more[6]};
  return differentiate<Wide, Stored>(p, threads);
}
