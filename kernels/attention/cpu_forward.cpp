// out = softmax(scale * q k' + mask) v, with one query in each vector lane.
//
// Order:    a score is one running sum over the head dimension. The largest visible score is found first. The
//           weights are then one running sum over the keys, in float64. The weights times v are one running sum in
//           each segment, counted from the query's first visible key, and the segments are added in float64. A masked
//           key adds an exact zero. So it cannot matter where the visible keys lie.
// Rounding: once, to the output type, after the division.
// Free:     which queries share a panel, which columns of v share a task, the vector width and the threads.
#include "cpu.h"

#include "../pointwise/lanes.h"
#include "generated.h"  // our_log

namespace {

constexpr int64_t BLOCK_KEYS = 96, LEAST_COLUMNS = 16;
// Keys in one running sum. After a dominant key, the rest of its segment is rounded to that key's last bit.
template <class T>
constexpr int64_t SEGMENT = std::is_same_v<T, double> ? int64_t(1) << 62 : 4 * BLOCK_KEYS;

struct Problem : Call {
  const Tensor &out, &lse;
  int64_t keys = k.size[2];
  // With `causal`: the place of the first query among the keys, and the most keys that a query sees.
  int64_t offset = 0, window = keys;
  // With a row of a block table, the first dimension of k and v counts pages, and not the batch.
  const int64_t* pages = nullptr;
};

// The columns of v in one task. Threads that would be idle take a share of them, and each finds the scores again.
struct Columns {
  int64_t first, count;
};

// The queries of one panel: consecutive (position, head) pairs among the heads that share a key head.
template <class T, class S>
class Queries {
  static constexpr int64_t W = WIDTH<T>, N = LANES<T>;
  const Problem& p;
  const int64_t group = p.q.size[1] / p.k.size[1], dim = p.q.size[3];
  int64_t first_column, value_dim, batch, key_head, rows, first = 0, end = 0;
  T *queries, *sums, *spare, *weights, denominators[W], row_max[W];
  double* totals;
  int64_t positions[W], heads[W];

  static int64_t padded(int64_t size) { return ceil_div(size, N) * N; }

  const S* row_of(const Tensor& x, int64_t key, int64_t column = 0) const {
    if (!p.pages) return x.at<S>(batch, key_head, key, column);
    return x.at<S>(std::clamp<int64_t>(p.pages[key / x.size[2]], 0, x.size[0] - 1), key_head, key % x.size[2], column);
  }

  // The keys in the block that begins at `key`. They lie in one page.
  int64_t block_at(int64_t key, int64_t stop) const {
    return std::min({BLOCK_KEYS, stop - key, p.k.size[2] - key % p.k.size[2]});
  }

  // Some columns of a block of k or v. Few queries would wait for each of its lines in turn, so all are fetched at once.
  Scalars<T> block_of(const Tensor& x, int64_t key, int64_t count, int64_t column, int64_t columns) const {
    const S* from = row_of(x, key, column);
    for (int64_t row = 0; rows < W && row < count; row++) {
      for (int64_t at = 0; at < columns; at += 64 / sizeof(S)) __builtin_prefetch(from + row * x.stride[2] + at, 0, 2);
    }
    return as_scalars(spare, from, x.stride[2], x.stride[3], count, columns);
  }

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

  void read_ranges() {
    first = p.keys;
    for (int64_t lane = 0; lane < rows; lane++) {
      first = std::min(first, p.bound(positions[lane], 0));
      end = std::max(end, p.bound(positions[lane], 1));
    }
    first = std::min(first, end);
    std::fill(weights + first * W, weights + end * W, T(-INFINITY));
    for (int64_t lane = 0; lane < rows; lane++) {
      int64_t stop = p.bound(positions[lane], 1);
      for (int64_t key = p.bound(positions[lane], 0); key < stop; key++) weights[key * W + lane] = 0;
    }
  }

  // Leaves the additive mask in `weights`, and the keys that any query sees in [first, end).
  void read_mask() {
    auto end_of = [&](int64_t lane) { return std::clamp<int64_t>(p.offset + positions[lane] + 1, 0, p.keys); };
    if (p.ranges.data) return read_ranges();
    end = p.causal ? end_of(rows - 1) : p.keys;
    if (!p.mask.data) {
      first = std::max<int64_t>(end_of(0) - p.window, 0);
      std::fill(weights + first * W, weights + end * W, T(0));
      for (int64_t lane = 0; p.causal && lane < rows; lane++) {
        for (int64_t key = first; key < end_of(lane) - p.window; key++) weights[key * W + lane] = -INFINITY;
        for (int64_t key = end_of(lane); key < end; key++) weights[key * W + lane] = -INFINITY;
      }
      return;
    }
    auto read = [&](auto storage) {
      auto start = [&](int64_t lane) { return p.mask.at<decltype(storage)>(batch, heads[lane], positions[lane]); };
      gather(weights, start, p.mask.stride[3], end);
    };
    with_mask_storage<T>(p.mask, read);
    auto unseen = [&](int64_t key) {
      const T* at = weights + key * W;  // the lanes after `rows` repeat the last
      return !any(~(load<T>(at) <= T(p.masked)) | ~(load<T>(at + N) <= T(p.masked)));
    };
    while (first < end && unseen(first)) first++;
    while (first < end && unseen(end - 1)) end--;
  }

  // Turns the mask in `weights` into scores, and those into weights that are not yet divided by their sum.
  void weigh() {
    gather(queries, [&](int64_t lane) { return p.q.at<S>(batch, heads[lane], positions[lane]); }, p.q.stride[3], dim);
    const auto hidden = splat<T>(-INFINITY), scale = splat<T>(p.scale);
    Vector<T> maxima[PANEL_VECTORS];
    std::fill_n(maxima, PANEL_VECTORS, hidden);
    for (int64_t key = first, count; key < end; key += count) {
      count = block_at(key, end);
      k_loop(sums, block_of(p.k, key, count, 0, dim), queries, count, dim, false);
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
      for (T* at = weights + first * W + lane; at < weights + end * W; at += W) {
        auto score = load<T>(at);
        auto weight = score == hidden ? splat<T>(-0.0) : exp_negative(score - maxima[lane / N]);
        store(at, weight);
      }
      store(row_max + lane, maxima[lane / N]);
    }
  }

  void sum_weights() {
    constexpr int D = LANES<double>;
    Vector<double> total[W / D] = {};
    for (const T* at = weights + first * W; at < weights + end * W; at += W) {
      UNROLL for (int i = 0; i < W / D; i++) total[i] += as_doubles(at + i * D);
    }
    UNROLL for (int i = 0; i < W / D; i++) narrow_into<double>(denominators + i * D, total[i], D);
  }

  void drop_weights() {
    for (int64_t lane = 0; lane < rows; lane += N) {
      Words<T> seeds = {};
      for (int64_t i = lane; i < std::min(lane + N, rows); i++) {
        seeds[i - lane] = *p.seeds.at<uint32_t>(0, batch, positions[i], heads[i]);
      }
      for (int64_t key = first; key < end; key++) {
        T* at = weights + key * W + lane;
        store(at, load<T>(at) * kept<T>(seeds, Words<T>{} + uint32_t(key), p.threshold));
      }
    }
  }

  void write_lse() const {
    for (int64_t i = 0; i < rows; i++) {
      T logarithm = bi_compile::our_log(Vector<T, 1>{denominators[i]})[0];
      *p.lse.at<T>(0, batch, positions[i], heads[i]) = denominators[i] == 0 ? INFINITY : row_max[i] + logarithm;
    }
  }

  // A masked key has the weight -0.
  bool sees(int64_t lane, int64_t key) const { return weights[key * W + lane] != 0 || !std::signbit(weights[key * W + lane]); }

  // The query's first visible key, or `end`.
  int64_t anchor(int64_t lane) const {
    int64_t key = first;
    while (key < end && !sees(lane, key)) key++;
    return key;
  }

  // Adds the keys from `key` to `stop` to `sums`. `panel(key, count)` gives the weights of a block.
  template <class Panel>
  void add_values(int64_t key, int64_t stop, Panel panel) {
    for (int64_t count; key < stop; key += count) {
      count = block_at(key, stop);
      auto values = block_of(p.v, key, count, first_column, value_dim);
      k_loop(sums, Scalars<T>{values.data, 1, values.row_stride}, panel(key, count), value_dim, count, true);
    }
  }

  void sum_values() {
    auto all_weights = [&](int64_t key, int64_t) { return weights + key * W; };
    int64_t size = padded(value_dim) * W;
    std::fill_n(sums, size, T(0));
    if (end - first <= SEGMENT<T>) return add_values(first, end, all_weights);

    // A query's segments begin `phases` keys after those that are counted from `first`.
    T phases[W] = {};
    for (int64_t lane = 0; lane < rows; lane++) {
      if (denominators[lane] != 0) phases[lane] = (anchor(lane) - first) % SEGMENT<T>;
    }
    int64_t spread = *std::max_element(phases, phases + W);
    std::memset(totals, 0, size * sizeof(double));
    for (int64_t start = first; start < end; start += SEGMENT<T>) {
      // These keys end a segment for some queries, and begin the next for the others. So they are added twice, each
      // time with zeros for the other queries, in the memory of `queries`, which is free by now.
      int64_t shared = std::min(start + spread, end);
      auto weights_of = [&](bool ending) {
        return [&, ending](int64_t key, int64_t count) {
          for (int64_t at = 0; at < count * W; at += N) {
            auto ends = T(key - start + at / W) < load<T>(phases + at % W);
            store(queries + at, (ending ? ends : ~ends) ? load<T>(weights + key * W + at) : Vector<T>{});
          }
          return queries;
        };
      };
      if (start > first) {
        add_values(start, shared, weights_of(true));
        add_to_totals(totals, sums, size);
        std::fill_n(sums, size, T(0));
      }
      add_values(start, shared, weights_of(false));
      add_values(shared, std::min(start + SEGMENT<T>, end), all_weights);
    }
    add_to_totals(totals, sums, size);
    for (int64_t at = 0; at < size; at += LANES<double>) narrow_into<double>(sums + at, load<double>(totals + at), size);
  }

  // 0 times inf or NaN is NaN. This is the same sum without the masked keys.
  Vector<T> sum_visible_values(int64_t lane, int64_t column) const {
    double total[N] = {};
    T sum[N];
    for (int64_t start = anchor(lane); start < end; start += SEGMENT<T>) {
      Vector<T> chain = {};
      for (int64_t key = start; key < std::min(start + SEGMENT<T>, end); key++) {
        if (!sees(lane, key)) continue;
        auto value = widen<T>(row_of(p.v, key, first_column + column), p.v.stride[3], value_dim - column);
        chain = fused(value, splat(weights[key * W + lane]), chain);
      }
      store(sum, chain);
      add_to_totals(total, sum, N);
    }
    std::copy_n(total, N, sum);
    return load<T>(sum);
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
          narrow_into<T>(p.out.at<S>(batch, positions[i], heads[i], first_column + column), result, value_dim - column);
        }
      }
    }
  }

 public:
  static int64_t widest(const Problem& p) { return padded(std::max({p.q.size[3], p.v.size[3], BLOCK_KEYS})); }
  static int64_t scratch_size(const Problem& p) { return widest(p) * (4 * W + BLOCK_KEYS) + padded(p.keys) * W; }

  Queries(const Problem& p, T* scratch, Columns columns, int64_t batch, int64_t key_head, int64_t row)
      : p(p), first_column(columns.first), value_dim(columns.count), batch(batch), key_head(key_head),
        rows(std::min(W, p.q.size[2] * group - row)) {
    for (int64_t lane = 0, position = row / group, member = row % group; lane < rows; lane++) {
      positions[lane] = position, heads[lane] = key_head * group + member;
      if (++member == group) position++, member = 0;
    }
    queries = scratch;
    sums = queries + widest(p) * W;
    totals = reinterpret_cast<double*>(sums + widest(p) * W);
    spare = sums + 3 * widest(p) * W;
    weights = spare + widest(p) * BLOCK_KEYS;
  }

  void attend() {
    read_mask();
    weigh();
    sum_weights();
    if (p.seeds.data) drop_weights();
    sum_values();
    write();
    if (p.lse.data && first_column == 0) write_lse();
  }
};

// Calls body(task, columns, scratch) for each share of each task.
template <class T, class S, class Body>
bool for_each_share(const Problem& p, int64_t tasks, int64_t threads, Body body) {
  int64_t all = p.v.size[3], wanted = std::max<int64_t>(threads / std::max<int64_t>(tasks, 1), 1);
  int64_t width = std::max<int64_t>(ceil_div(all, wanted * LEAST_COLUMNS), 1) * LEAST_COLUMNS;
  int64_t shares = std::max<int64_t>(ceil_div(all, width), 1);
  return for_each_task<T>(tasks * shares, threads, Queries<T, S>::scratch_size(p), [&](int64_t share, T* scratch) {
    int64_t first = share % shares * width;
    body(share / shares, Columns{first, std::min(width, all - first)}, scratch);
  });
}

template <class T, class S>
bool attend(const Problem& p, int64_t threads) {
  int64_t key_heads = p.k.size[1], panels = ceil_div(p.q.size[2] * (p.q.size[1] / key_heads), WIDTH<T>);
  int64_t tasks = p.q.size[0] * key_heads * panels;
  return for_each_share<T, S>(p, tasks, threads, [&](int64_t task, Columns columns, T* scratch) {
    int64_t pair = task / panels;
    Queries<T, S>(p, scratch, columns, pair / key_heads, pair % key_heads, task % panels * WIDTH<T>).attend();
  });
}

// The requests of paged_op.py. All their queries lie in the one row of q.
struct Requests {
  const Tensor &table, &starts, &lengths;

  int64_t size() const { return lengths.size[3]; }
  int64_t start(int64_t request) const { return *starts.at<int64_t>(0, 0, 0, request); }
  int64_t length(int64_t request) const { return *lengths.at<int64_t>(0, 0, 0, request); }
};

template <class T, class S>
bool attend(Problem all, Requests requests, int64_t threads) {
  int64_t key_heads = all.k.size[1], group = all.q.size[1] / key_heads, tokens = all.q.size[2];
  auto start = [&](int64_t request) { return std::clamp<int64_t>(requests.start(request), 0, tokens); };
  Scratch<int64_t> ends(requests.size());  // of each request's panels
  if (!ends.data) return false;
  int64_t panels = all.keys = 0;
  for (int64_t request = 0; request < requests.size(); request++) {
    ends.data[request] = panels += ceil_div(std::max<int64_t>(start(request + 1) - start(request), 0) * group, WIDTH<T>);
    all.keys = std::min(std::max(all.keys, requests.length(request)), requests.table.size[3] * all.k.size[2]);
  }
  return for_each_share<T, S>(all, panels * key_heads, threads, [&](int64_t task, Columns columns, T* scratch) {
    int64_t panel = task % panels, request = std::upper_bound(ends.data, ends.data + requests.size(), panel) - ends.data;
    Tensor q = all.q, out = all.out;
    q.data = reinterpret_cast<char*>(q.at<S>(0, 0, start(request)));
    out.data = reinterpret_cast<char*>(out.at<S>(0, start(request)));
    q.size[2] = start(request + 1) - start(request);
    int64_t keys = std::clamp<int64_t>(requests.length(request), 0, all.keys);
    Call call = {q, all.k, all.v, all.mask, all.ranges, all.seeds, true, all.scale, all.masked, 0};
    Problem p = {call, out, all.lse, keys, keys - q.size[2], all.window, requests.table.at<int64_t>(0, 0, request)};
    int64_t row = (panel - (request ? ends.data[request - 1] : 0)) * WIDTH<T>;
    Queries<T, S>(p, scratch, columns, 0, task / panels, row).attend();
  });
}

}  // namespace

// After the call's tensors come out and lse, and then Requests if `window` is not 0. Returns false if memory ran out.
extern "C" bool run(const Tensor* t, int64_t threads, bool causal, double scale, double masked, uint32_t threshold,
                    int64_t window) {
  const Tensor* more = t + Call::TENSORS;
  Problem p = {{t[0], t[1], t[2], t[3], t[4], t[5], causal, scale, masked, threshold}, more[0], more[1]};
  if (!window) return attend<Wide, Stored>(p, threads);
  p.window = window;
  return attend<Wide, Stored>(p, {more[2], more[3], more[4]}, threads);
}
