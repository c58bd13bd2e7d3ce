// This rig runs the GPU's attention without the rest of the model, for the benchmark and the tests.
#pragma once

#include <vector>

#include "backend/cuda/attention.h"
#include "backend/cuda/buffer.h"
#include "backend/cuda/kv_pages.h"
#include "backend/cuda/launcher.h"
#include "backend/formats.h"
#include "gpu/noise.h"

namespace reasoning_core::bench {

// Branches builds the pages of a tree, with one decoding row at the end of each branch. A page's
// slot in the KV pool is its index in `pages`.
struct Branches {
  // Returns one branch of `tokens` tokens, whose last `count` are all rows, as in a prefill.
  static Branches prompt(int tokens, int count) {
    Branches one = Branches().grow(1, tokens);
    one.rows.clear();
    for (int at = tokens - count; at < tokens; ++at)
      one.rows.push_back({0, at, at / kPageTokens, true});
    return one;
  }

  // Adds another tree's pages and rows. The result cannot grow.
  Branches& beside(const Branches& other) {
    const int first = count_of(pages);
    for (const StepPage& page : other.pages)
      pages.push_back({first + page.slot, page.parent < 0 ? -1 : first + page.parent});
    for (const Row& row : other.rows) rows.push_back({0, row.position, first + row.page, true});
    return *this;
  }

  // Adds `children` branches of `tokens` tokens under each leaf, or at the top if the tree is
  // empty. As after a fork, each child has its own copy of a last page that was not full.
  Branches& grow(int children, int tokens) {
    const int whole_pages = length / kPageTokens;
    std::vector<Row> leaves;
    for (const Row& leaf : rows) {
      const int shared = length % kPageTokens == 0 ? leaf.page : pages[leaf.page].parent;
      for (int child = 0; child < children; ++child) {
        int page = shared;
        for (int depth = whole_pages; depth < pages_for(length + tokens); ++depth) {
          pages.push_back({count_of(pages), page});
          page = count_of(pages) - 1;
        }
        leaves.push_back({0, length + tokens - 1, page, true});
      }
    }
    rows = std::move(leaves);
    length += tokens;
    return *this;
  }

  // Returns branches that read the same slots, but in which each row lists its own pages, so that
  // the attention plan groups no two rows together.
  Branches one_by_one() const {
    Branches apart{{}, rows, length};
    for (Row& row : apart.rows) {
      const int first = count_of(apart.pages);
      apart.pages.resize(first + row.position / kPageTokens + 1);
      for (int at = count_of(apart.pages) - 1, page = row.page; at >= first; --at) {
        apart.pages[at] = {pages[page].slot, at == first ? -1 : at - 1};
        page = pages[page].parent;
      }
      row.page = count_of(apart.pages) - 1;
    }
    return apart;
  }

  std::vector<StepPage> pages;
  std::vector<Row> rows{{0, 0, -1, true}};
  int length = 0;
};

struct AttentionRig {
  AttentionRig(const ModelSpec& spec, const cuda::Gpu& gpu, Precision precision, int slots,
               std::size_t wave_bytes)
      : spec(spec),
        pages(spec, kv_format(precision)),
        queue(stream, gpu),
        attention(spec, pages.format(), gpu, wave_bytes) {
    pages.allocate(slots);
  }

  // Every layer of the model must have this attention.
  const AttentionSpec& shape() const { return *spec.layers.front().attention(); }

  // Plans attention for `rows`, and uploads the plan. The caller fills `pages` and
  // attention.queries().
  void plan(std::span<const StepPage> step_pages, std::span<const Row> rows) {
    AttentionPlan plan;
    plan.build(step_pages, rows, cuda::Attention::kTaskRows,
               {.window = shape().window.value_or(kNoWindow)});
    attention.reserve(count_of(rows));
    out.reserve(count_of(rows), shape().query_size(), stream);
    io.clear();
    attention.add_to_upload(plan, io, uploaded);
    io.upload();
    stream.wait();
  }

  void fill_with_noise(int rows) const {
    bench::fill_with_noise(pages.device_address(0), pages.page_bytes() * pages.slots(), stream, 1);
    bench::fill_with_noise(attention.queries(),
                           sizeof(cuda::Half) * rows * shape().heads * cuda::padded_dim(shape()),
                           stream, 2);
  }

  void enqueue(int layer) {
    attention.run(uploaded, io, cuda::heads_of(shape()), pages.layer(layer), {}, nullptr,
                  out.operands(), queue);
  }

  ModelSpec spec;
  cuda::Stream stream;
  cuda::KvPages pages;
  cuda::StepIo io{stream};
  cuda::LaunchQueue queue;
  cuda::Launcher launcher{{&queue}};
  cuda::Attention attention;
  cuda::Attention::Uploaded uploaded;
  cuda::OperandBuffer out;
};

}  // namespace reasoning_core::bench
