#include "backend/cpu/set_products.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

std::ptrdiff_t rounded_size(const Matmul& product) {
  return rounded_groups(product.matrix) * product.rounded_stride;
}

// Returns whether two matrices would round a row of inputs to the same groups.
bool round_alike(const PackedMatrix& a, const PackedMatrix& b) {
  return rounded_groups(a) > 0 && a.format == b.format && a.passes == b.passes &&
         a.order == b.order;
}

void copy_rounded(const Matmul& from, const int* rows, const Matmul& to) {
  const int passes = to.matrix.passes;
  const int groups = rounded_groups(to.matrix);
  for (int group = 0; group < groups; ++group) {
    const InputGroup* source = from.rounded + group * from.rounded_stride;
    InputGroup* next = to.rounded + group * to.rounded_stride;
    for (int row = 0; row < to.rows; ++row) {
      for (int pass = 0; pass < passes; ++pass) *next++ = source[rows[row] * passes + pass];
    }
  }
}

}  // namespace

void SetProducts::run_activated_experts(const Buffer& in, const Routes& routes, Set set,
                                        const Activation& activation, Buffer& out) {
  gathered_.reserve(count_of(routes.row_at), in.columns());
  // An expert whose gate and up projection have different encodings needs a second product.
  for (const int segment : {0, 1}) {
    experts_.clear();
    for (int expert = 0; expert < count_of(set); ++expert) {
      const Products::Matrix& matrix = set[expert];
      if (segment >= count_of(matrix)) continue;
      add_expert(matrix[segment].packed, activating_epilogue(activation, segment, count_of(matrix)),
                 routes, expert, gathered_, out);
    }
    if (experts_.empty()) return;
    for (ExpertProduct& expert : experts_) expert.product.activation = activation;
    gather_inputs(in, routes);
    multiply_experts();
  }
}

void SetProducts::run_experts(const Buffer& in, const Routes& routes, Set set, Buffer& out) {
  experts_.clear();
  for (int expert = 0; expert < count_of(set); ++expert)
    add_expert(set[expert].front().packed, Epilogue::kStore, routes, expert, in, out);
  pool_->run_if(allot_rounded() >= kLeastGroupsToShare, count_of(experts_),
                [&](int index, int /*thread*/) { round_whole(experts_[index].product); });
  multiply_experts();
}

void SetProducts::add_expert(const PackedMatrix& matrix, Epilogue epilogue, const Routes& routes,
                             int expert, const Buffer& in, Buffer& out) {
  const int first = routes.starts[expert];
  const int rows = routes.starts[expert + 1] - first;
  if (rows == 0) return;
  experts_.push_back(
      {product_of(matrix, epilogue, rows, in.row(first), in.stride(), out.row(first), out.stride()),
       first});
}

// Gives each product room for its rounded inputs, and returns how many groups they have in all.
int SetProducts::allot_rounded() {
  std::ptrdiff_t total = 0;
  for (const ExpertProduct& expert : experts_) total += rounded_size(expert.product);
  rounded_.grow_to(total * sizeof(InputGroup));
  auto* next = rounded_.data<InputGroup>();
  for (ExpertProduct& expert : experts_) {
    expert.product.rounded = next;
    next += rounded_size(expert.product);
  }
  return static_cast<int>(total);
}

void SetProducts::round_whole(const Matmul& product) const {
  if (const int groups = rounded_groups(product.matrix); groups > 0)
    kernels_->round_inputs(product, 0, groups);
}

// Experts nearly always have one encoding. So each row is rounded once, as the first expert needs
// it, and the experts that agree with that one take copies.
void SetProducts::gather_inputs(const Buffer& in, const Routes& routes) {
  allot_rounded();
  const PackedMatrix& usual = experts_.front().product.matrix;
  Matmul rows =
      product_of(usual, Epilogue::kStore, routes.rows, in.row(0), in.stride(), nullptr, 0);
  round_inputs(*kernels_, *pool_, rounded_rows_, rows);
  const bool share = routes.rows * usual.inputs >= kLeastGroupsToShare * kScaleGroup;
  pool_->run_if(share, count_of(experts_), [&](int index, int /*thread*/) {
    const auto& [product, first_place] = experts_[index];
    const int* sources = &routes.row_at[first_place];
    if (round_alike(usual, product.matrix)) {
      copy_rounded(rows, sources, product);
      return;
    }
    for (int row = 0; row < product.rows; ++row)
      std::copy_n(in.row(sources[row]), usual.inputs, gathered_.row(first_place + row));
    round_whole(product);
  });
}

void SetProducts::multiply_experts() {
  int blocks = 0;
  int rows = 0;
  for (const ExpertProduct& expert : experts_) {
    blocks = std::max(blocks, expert.product.matrix.blocks);
    rows = std::max(rows, expert.product.rows);
  }
  scratch_.reserve(pool_->threads(), scratch_floats(*kernels_, rows));
  pool_->run(count_of(experts_) * blocks, [&](int task, int thread) {
    const Matmul& product = experts_[task / blocks].product;
    if (task % blocks < product.matrix.blocks)
      kernels_->matmul_block(product, task % blocks, scratch_.row(thread));
  });
}

// A product writes whole blocks, which could reach into the next head's slice. So each head's
// outputs go to the thread's own memory first.
void SetProducts::run_heads(const Buffer& in, int rows, Set set, Buffer& out) {
  const int heads = count_of(set);
  const int in_step = in.columns() / heads;
  const int out_step = out.columns() / heads;
  std::ptrdiff_t most_rounded = 0;
  for (const Products::Matrix& matrix : set) {
    const PackedMatrix& packed = matrix.front().packed;
    most_rounded =
        std::max<std::ptrdiff_t>(most_rounded, rounded_groups(packed) * rows * packed.passes);
  }
  rounded_.grow_to(pool_->threads() * most_rounded * sizeof(InputGroup));
  head_outputs_.reserve(pool_->threads() * rows, out_step);
  scratch_.reserve(pool_->threads(), scratch_floats(*kernels_, rows));
  pool_->run(heads, [&](int head, int thread) {
    Matmul product =
        product_of(set[head].front().packed, Epilogue::kStore, rows, in.row(0) + head * in_step,
                   in.stride(), head_outputs_.row(thread * rows), head_outputs_.stride());
    product.rounded = rounded_.data<InputGroup>() + thread * most_rounded;
    round_whole(product);
    for (int block = 0; block < product.matrix.blocks; ++block)
      kernels_->matmul_block(product, block, scratch_.row(thread));
    for (int row = 0; row < rows; ++row)
      std::copy_n(head_outputs_.row(thread * rows + row), out_step, out.row(row) + head * out_step);
  });
}

}  // namespace reasoning_core::cpu
