#include "backend/cpu/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "backend/device.h"
#include "backend/formats.h"
#include "base/fail.h"

namespace reasoning_core::cpu {
namespace {

// Raise this with any change to the order or the rounding of the arithmetic.
constexpr int kKernelVersion = 1;
constexpr int kRowsInTask = 8;
// With fewer rows than this, two threads that read one block lose more than one that waits.
constexpr int kLeastRowsToDivide = 32;

// Returns the product for at most `count` of the rows, from `first` on.
Matmul some_rows(Matmul product, int first, int count) {
  product.rows = std::min(count, product.rows - first);
  product.in += first * product.in_stride;
  product.out += first * product.out_stride;
  return product;
}

void multiply_in_place(float* values, int count, float multiplier) {
  if (multiplier == 1) return;
  for (int i = 0; i < count; ++i) values[i] *= multiplier;
}

}  // namespace

static_assert(Device<CpuDevice>);

CpuDevice::CpuDevice(const ModelSpec& spec, const DeviceSettings& settings)
    : spec_(spec),
      ropes_(spec),
      arithmetic_id_(arithmetic_id(concat("cpu-", settings.kernels->name), settings.weights,
                                   kv_format(settings.kv_dtype), kKernelVersion)),
      kernels_(settings.kernels),
      pool_(settings.shared_threads ? settings.shared_threads
                                    : std::make_shared<ThreadPool>(settings.threads)),
      packer_(kernels_->lanes, settings.weights, weights_, *pool_, settings.while_loading),
      pages_(spec, kv_format(settings.kv_dtype), settings.pool_pages + settings.host_pages),
      attention_(*kernels_, pages_, *pool_),
      samplers_(settings.threads, Sampler(*kernels_, spec.vocab_size)),
      angles_(ropes_.distinct.size()) {
  if (!settings.host_numa_node) return;
  bind_to_numa_node({host_address(settings.pool_pages), settings.host_pages * pages_.page_bytes()},
                    *settings.host_numa_node);
}

BackendInfo CpuDevice::info() const {
  return {.device = "cpu",
          .arithmetic_id = arithmetic_id_,
          .threads = pool_->threads(),
          .pool_pages = pages_.slots(),
          .page_bytes = pages_.page_bytes(),
          .weight_bytes = weights_.bytes_allocated()};
}

PackedMatrix CpuDevice::load(std::initializer_list<const Linear*> stacked_parts) {
  return packer_.stacked(stacked_parts);
}

PackedMatrix CpuDevice::load_gated(const Linear& gate, const Linear& up) {
  return packer_.gated(gate, up);
}

CpuDevice::Vector CpuDevice::load_vector(const std::vector<float>& values) {
  auto* kept = reinterpret_cast<float*>(weights_.allocate(values.size() * sizeof(float)));
  std::ranges::copy(values, kept);
  return {kept, values.size()};
}

template <class Body>
void CpuDevice::for_rows(int rows, const Body& body) {
  pool_->run(ceil_div(rows, kRowsInTask), [&](int task, int /*thread*/) {
    const int end = std::min(rows, (task + 1) * kRowsInTask);
    for (int row = task * kRowsInTask; row < end; ++row) body(row);
  });
}

void CpuDevice::begin(const StepPlan& plan) {
  plan_ = &plan;
  result_.samples.resize(plan.step->samples.size());
  result_.taps.resize(plan.step->taps.size());
  reached_.clear();
  for (int sample = 0; sample < count_of(result_.samples); ++sample) {
    if (plan.step->samples[sample].parent == kNoSample) reached_.push_back(sample);
  }
  copy_pages(plan.step->copies);
  for (std::size_t i = 0; i < angles_.size(); ++i) compute_angles(ropes_.distinct[i], angles_[i]);
}

// Threads share out layers and not copies, since one copy may read what an earlier one wrote.
// Keys lie across positions, so whole pages are copied.
void CpuDevice::copy_pages(std::span<const PageCopy> copies) {
  if (copies.empty()) return;
  pool_->run(spec_.layer_count(), [&](int layer, int /*thread*/) {
    for (const PageCopy& copy : copies) {
      std::memcpy(pages_.head(copy.to, layer, 0), pages_.head(copy.from, layer, 0),
                  pages_.layout()[layer].bytes());
    }
  });
}

void CpuDevice::compute_angles(const Rope& rope, Buffer& angles) {
  const int pairs = count_of(rope.frequencies);
  angles.reserve(count_of(plan_->rows), 2 * pairs);
  for_rows(count_of(plan_->rows), [&](int row) {
    float* out = angles.row(row);
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(plan_->rows[row].position) * rope.frequencies[pair];
      out[pair] = std::cos(angle) * rope.magnitude;
      out[pairs + pair] = std::sin(angle) * rope.magnitude;
    }
  });
}

void CpuDevice::embed(const Matrix& table, float multiplier, Buffer& out) {
  for_rows(count_of(plan_->rows), [&](int row) {
    unpack_row(table, kernels_->lanes, plan_->rows[row].token, out.row(row));
    multiply_in_place(out.row(row), table.inputs, multiplier);
  });
}

void CpuDevice::read_inputs(Buffer& out) {
  const std::vector<float>& inputs = plan_->step->inputs;
  const std::size_t width = inputs.size() / plan_->rows.size();
  for (int row = 0; row < count_of(plan_->rows); ++row) {
    std::copy_n(&inputs[row * width], width, out.row(plan_->place[row]));
  }
}

void CpuDevice::rms_norm(const Buffer& in, int first, int rows, Vector weight, Buffer& out) {
  for_rows(rows, [&](int row) {
    kernels_->rms_norm(in.row(first + row), weight.data(), count_of(weight), spec_.norm_epsilon,
                       out.row(row));
  });
}

void CpuDevice::multiply(Epilogue epilogue, float multiplier, const Buffer& in, int rows,
                         const Matrix& matrix, Buffer& out) {
  const Matmul product{.matrix = matrix,
                       .epilogue = epilogue,
                       .multiplier = multiplier,
                       .rows = rows,
                       .in = in.row(0),
                       .in_stride = in.stride(),
                       .out = out.row(0),
                       .out_stride = out.stride()};
  const int threads = pool_->threads();
  matmul_scratch_.reserve(threads, (kWidenedInputs + rows) * 4 * kernels_->lanes);
  if (rows < kLeastRowsToDivide) {
    pool_->run(matrix.blocks, [&](int block, int thread) {
      kernels_->matmul_block(product, block, matmul_scratch_.row(thread));
    });
    return;
  }
  // Each thread's share is as many whole blocks, and then some rows of those that are left over.
  const int whole = matrix.blocks / threads;
  const std::int64_t rows_left = std::int64_t{matrix.blocks % threads} * rows;
  pool_->run(threads * (whole + 1), [&](int task, int thread) {
    const int share = task / (whole + 1);
    float* scratch = matmul_scratch_.row(thread);
    if (task % (whole + 1) < whole) {
      kernels_->matmul_block(product, task - share, scratch);
      return;
    }
    const auto end = static_cast<int>(rows_left * (share + 1) / threads);
    for (auto at = static_cast<int>(rows_left * share / threads); at < end;) {
      const Matmul part = some_rows(product, at % rows, end - at);
      kernels_->matmul_block(part, threads * whole + at / rows, scratch);
      at += part.rows;
    }
  });
}

void CpuDevice::matmul(const Buffer& in, int rows, const Matrix& matrix, Buffer& out) {
  multiply(Epilogue::kStore, 1, in, rows, matrix, out);
}

void CpuDevice::matmul_add(const Buffer& in, int rows, const Matrix& matrix, float multiplier,
                           Buffer& out) {
  multiply(Epilogue::kAdd, multiplier, in, rows, matrix, out);
}

void CpuDevice::matmul_swiglu(const Buffer& in, int rows, const Matrix& gated, Buffer& out) {
  multiply(Epilogue::kSwiglu, 1, in, rows, gated, out);
}

void CpuDevice::rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const int size = spec.head_dim;
  const int rope = ropes_.of_layer[layer];
  const int rotated = spec.rope ? 2 * count_of(spec.rope->frequencies) : 0;
  for_rows(count_of(plan_->rows), [&](int index) {
    // The key heads follow the query heads.
    for (int head = 0; head < spec.heads + spec.kv_heads; ++head) {
      float* values = qkv.row(index) + head * size;
      const Vector norm = head < spec.heads ? query_norm : key_norm;
      if (!norm.empty()) kernels_->rms_norm(values, norm.data(), size, spec_.norm_epsilon, values);
      if (rotated > 0) kernels_->rotate(values, angles_[rope].row(index), rotated);
    }
    multiply_in_place(qkv.row(index), spec.query_size(), spec.query_multiplier);
    const int offset = plan_->rows[index].position % kPageTokens;
    for (const Slot slot : plan_->slots_of(index)) {
      for (int head = 0; head < spec.kv_heads; ++head) {
        const float* key = qkv.row(index) + spec.query_size() + head * size;
        kernels_->write_kv(pages_.shape(layer), key, key + spec.kv_size(), offset,
                           pages_.head(slot, layer, head));
      }
    }
  });
}

void CpuDevice::attend(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out) {
  attention_.run(layer, plan, qkv, out);
}

void CpuDevice::tap(int layer, const Buffer& residual) {
  const std::vector<Tap>& taps = plan_->step->taps;
  for (std::size_t i = 0; i < taps.size(); ++i) {
    if (taps[i].layer != layer) continue;
    const float* row = residual.row(plan_->place[taps[i].row]);
    result_.taps[i].assign(row, row + spec_.hidden_size);
  }
}

void CpuDevice::sample(Buffer& logits, int first, int rows) {
  for (int row = 0; row < rows; ++row) {
    std::fill(logits.row(row) + spec_.vocab_size,
              logits.row(row) + round_up(spec_.vocab_size, kRowPadding),
              -std::numeric_limits<float>::infinity());
  }
  const std::vector<Sample>& samples = plan_->step->samples;
  const auto row_of = [&](int sample) { return plan_->place[samples[sample].row] - first; };
  while (true) {
    const auto due = std::ranges::partition(reached_, [&](int one) { return row_of(one) >= rows; });
    if (due.empty()) return;
    due_samples_.assign(due.begin(), due.end());
    reached_.erase(due.begin(), due.end());
    pool_->run(count_of(due_samples_), [&](int task, int thread) {
      const int sample = due_samples_[task];
      samplers_[thread].run(logits.row(row_of(sample)), samples[sample], result_.samples[sample]);
    });
    for (const int sample : due_samples_) {
      const int next = result_.samples[sample].next = accepted_draft(sample);
      if (next != kNoSample) reached_.push_back(next);
    }
  }
}

int CpuDevice::accepted_draft(int sample) const {
  const Step& step = *plan_->step;
  int draft = plan_->drafts[sample].first_child;
  while (draft != kNoSample &&
         step.rows[step.samples[draft].row].token != result_.samples[sample].token) {
    draft = plan_->drafts[draft].next_sibling;
  }
  return draft;
}

}  // namespace reasoning_core::cpu
