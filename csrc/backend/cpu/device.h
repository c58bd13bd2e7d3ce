#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/attention.h"
#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/key_biases.h"
#include "backend/cpu/kv_pages.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/products.h"
#include "backend/cpu/recurrence.h"
#include "backend/cpu/router.h"
#include "backend/cpu/sampler.h"
#include "backend/cpu/set_products.h"
#include "backend/rope_table.h"
#include "backend/step_plan.h"
#include "base/thread_pool.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core::cpu {

// The engine's options, once every default has been resolved for this machine and model.
struct DeviceSettings {
  const Kernels* kernels;
  int threads;
  int pool_pages;
  // On the CPU, the host cache is simply more pool, which is used last.
  int host_pages;
  std::optional<int> host_numa_node;
  LoadPlan weights;
  Precision kv_dtype;
  // Models that take turns share their threads, since idle ones spin for a while. If this is null,
  // the device starts its own.
  std::shared_ptr<ThreadPool> shared_threads{};
};

// The Device of backend/device.h, which documents these operations. Here each of them is done by
// the time that it returns.
class CpuDevice {
 public:
  using Matrix = Products::Matrix;
  using MatrixSet = std::vector<Matrix>;
  using Vector = std::span<const float>;
  using Buffer = cpu::Buffer;
  using Operand = cpu::Buffer;
  static constexpr int kLogitRows = 64;

  CpuDevice(const ModelSpec& spec, const DeviceSettings& settings);
  BackendInfo info() const;
  std::byte* host_address(Slot slot) const { return pages_.page(slot); }
  static std::unique_ptr<PageCopier> new_copier() { return nullptr; }
  const PageLayout& layout() const { return pages_.layout(); }
  KvFormat kv_format() const { return kv_format_; }
  int task_rows() const { return attention_.task_rows(); }

  Matrix load(std::initializer_list<const Linear*> stacked_parts);
  Matrix load_gated(const Linear& gate, const Linear& up);
  MatrixSet load_set(std::span<const Linear* const> matrices);
  MatrixSet load_gated_set(std::span<const Linear* const> gates,
                           std::span<const Linear* const> ups);
  Vector load_vector(const std::vector<float>& values);
  void load_key_bias(int layer, const std::vector<float>& bias) { key_biases_.set(layer, bias); }
  void load_recurrent(int layer, RecurrentVectors vectors) {
    recurrence_.load(layer, std::move(vectors));
  }
  // The pool's size does not depend on the buffers, so they can grow with the steps.
  void finish_loading(const std::function<void(int, int)>& /*reserve_buffers*/) {
    load_plan_.finish();
  }
  void check_room(const Weights& weights, Precision precision) const;
  void drop_weights() { weights_ = {}; }
  void start_reloading(const Weights& weights, Precision precision);
  // The weights are in the host's memory already, and the pool's comes back as it is touched.
  void sleep() { pages_.discard(); }
  static void wake() {}
  static void reserve(Buffer& buffer, int rows, int columns) { buffer.reserve(rows, columns); }

  void begin(const StepPlan& plan);
  void submit() {}
  StepResult& finish() { return result_; }

  void embed(const Matrix& table, float multiplier, Buffer& out);
  void read_inputs(Buffer& out);
  void rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon, Buffer& out);
  void rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
                         float epsilon);
  void add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon, Buffer& out);
  void to_operand(const Buffer& in, int rows, Buffer& out);
  void clear(Buffer& values, int rows);
  void scale(Buffer& values, int rows, float multiplier);
  void soft_cap(Buffer& values, int rows, float cap);
  void gate(Buffer& values, int rows, const Buffer& gates, Gating gating);
  void matmul(const Buffer& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_add(const Buffer& in, int rows, const Matrix& matrix, float multiplier, Buffer& out);
  void matmul_activate(const Buffer& in, int rows, const Matrix& matrix,
                       const Activation& activation, Buffer& out);
  void rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv);
  void attend(int layer, int rows, Vector sinks, const Buffer& qkv, Buffer& out);
  void recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
             Buffer& out);
  void matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out);
  void rope_and_write_latent(int layer, Buffer& latents);
  void finish_latent_queries(int layer, int rows, const Buffer& queries, Buffer& absorbed);
  void route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec, Vector bias,
             Vector scales);
  std::span<const int> chosen_experts(int layer) const { return chosen_experts_[layer]; }
  void experts_activate(const Buffer& in, const MatrixSet& set, const Activation& activation,
                        Buffer& out);
  void experts_matmul(const Buffer& in, const MatrixSet& set, Buffer& out);
  void combine(const Buffer& outputs, float multiplier, Buffer& out);
  void tap(int layer, const Buffer& residual);
  // A draft's sample is served only once its parent has drawn the token that the draft guessed.
  void sample(Buffer& logits, int first, int rows);

 protected:
  const Routes& routes() const { return router_.routes(); }

 private:
  void rotate_latent_end(int layer, int row, const float* from, float* to) const;
  void copy_pages(std::span<const PageCopy> copies);
  void copy_parts(std::span<const PageCopy> copies);
  void write_kv(int layer, int row, float* keys);
  void compute_angles(const Rope& rope, Buffer& angles);
  int accepted_draft(int sample) const;
  template <class Body>
  void for_rows(int rows, const Body& body);

  ModelSpec spec_;
  RopeTable ropes_;
  KeyBiases key_biases_;
  KvFormat kv_format_;
  const Kernels* kernels_;
  std::shared_ptr<ThreadPool> pool_;
  Arena weights_;
  LoadPlan load_plan_;
  Packer packer_;
  Products products_;
  SetProducts set_products_;
  Router router_;
  KvPages pages_;
  Attention attention_;
  Recurrence recurrence_;
  std::vector<Sampler> samplers_;  // [thread]

  const StepPlan* plan_ = nullptr;
  // For each RoPE, this has each row's cosines and then its sines.
  std::vector<Buffer> angles_;
  std::vector<std::vector<int>> chosen_experts_;  // [layer]
  // add_rms_norm() normalises into this.
  Buffer normed_;
  // These samples count, since they are no drafts or were guessed right, and are yet to be served.
  std::vector<int> reached_;
  std::vector<int> due_samples_;
  StepResult result_;
};

}  // namespace reasoning_core::cpu
