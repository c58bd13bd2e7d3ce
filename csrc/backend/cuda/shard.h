#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backend/cuda/attention.h"
#include "backend/cuda/buffer.h"
#include "backend/cuda/kv_pages.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/products.h"
#include "backend/cuda/recurrence.h"
#include "backend/cuda/router.h"
#include "backend/cuda/sampler.h"
#include "backend/cuda/settings.h"
#include "backend/cuda/share.h"
#include "backend/rope_table.h"

namespace reasoning_core::cuda {

// A Shard is one GPU's part of a CudaDevice: its weights, its lanes of the pool and its queue. It
// has the device's operations, on its own buffers and for its own heads. They only queue launches.
// For all the rest, apart from reserve(), the shard's GPU must be the current one.
class Shard {
 public:
  using Matrix = Products::Matrix;
  using MatrixSet = Products::MatrixSet;
  using Vector = const float*;
  using Buffer = BufferOf<float>;
  using Operand = OperandBuffer;

  // The settings must outlive the shard.
  Shard(const ModelSpec& whole, Share share, DeviceSettings& settings);

  const Stream& stream() const { return stream_; }
  LaunchQueue& queue() { return queue_; }
  KvPages& pages() { return pages_; }
  const WeightMemory& weights() const { return weights_; }
  const Router& router() const { return router_; }

  void start_loading();
  // These two take a share of the outputs of each part.
  Matrix load(std::span<const Linear* const> stacked_parts, Share outputs);
  Matrix load_gated(const Linear& gate, const Linear& up, Share outputs);
  MatrixSet load_set(std::span<const Linear* const> matrices);
  MatrixSet load_gated_set(std::span<const Linear* const> gates, std::span<const Linear* const> ups,
                           bool apart);
  Vector load_vector(std::vector<float> values);
  // `peak` is the largest size of an element of the bias, in any shard.
  void load_key_bias(int layer, std::span<const float> bias, float peak);
  void load_recurrent(int layer, const RecurrentVectors& vectors);
  void finish_loading(int rows);
  void drop_weights();
  void sleep();
  void wake();

  void reserve(Buffer& buffer, int rows, int columns, int spare_columns);
  void reserve(Operand& operand, int rows, int columns, int spare_columns);
  // Uploads the step, and leaves its page copies in the queue. The first shard must begin first.
  void begin(const StepPlan& plan, int graph_rows, const Shard& first);
  // Only the first shard has results. It calls these three in turn, and waits before the last.
  void accept_drafts() { sampler_.accept_drafts(io_, queue_); }
  void download() const { io_.download(); }
  StepResult& read_results();

  void embed(const Matrix& table, Token first_token, float multiplier, Buffer& out);
  void read_inputs(Buffer& out);
  void read_inputs(Operand& out);
  void rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon, Operand& out);
  void rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
                         float epsilon);
  void add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon, Buffer& out);
  void to_operand(const Buffer& in, int rows, Operand& out);
  void map(MapValues::Kind kind, float number, Buffer& values, int rows);
  void gate(Operand& values, int rows, const Buffer& gates, Gating gating);
  void matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_add(const Operand& in, int rows, const Matrix& matrix, float multiplier, Buffer& out);
  void matmul_activate(const Operand& in, int rows, const Matrix& matrix,
                       const Activation& activation, Operand& out);
  void rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, const Buffer& qkv);
  void attend(int layer, int rows, Vector sinks, Operand& out);
  void recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
             Operand& out);
  void matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out);
  void matmul_heads(const Operand& in, int rows, const MatrixSet& set, Operand& out);
  void rope_and_write_latent(int layer, const Buffer& latents);
  void finish_latent_queries(int layer, int rows, const Buffer& queries, const Buffer& absorbed);
  void route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec, Vector bias,
             Vector scales);
  std::span<const int> chosen_experts(int layer) const;
  void experts_activate(const Operand& in, const MatrixSet& set, const Activation& activation,
                        Operand& out);
  void experts_matmul(const Operand& in, const MatrixSet& set, Buffer& out);
  void tap(int layer, const Buffer& residual);
  void sample(const Buffer& logits, int first);

 private:
  const PageLayout& layout() const { return pages_.layout(); }
  bool has_results() const { return share_.index == 0; }
  void expect_results(int graph_rows);
  void upload_moves();
  // These are a StepPlan::SlotLists in the step's upload.
  struct UploadedWrites {
    ListHandle<DeviceRow> rows;
    ListHandle<Slot> slots;
  };
  UploadedWrites add_writes(const StepPlan::SlotLists& writes);
  void copy_pages(WordRange copies, WordRange part_copies);
  LayerPages pages_of(int layer) const { return pages_.layer(layer, io_.list(part_slots_)); }
  template <class Target>
  void move_inputs(Target to, float scale);
  Matrix pack_segments(std::span<const Segment> segments, Share outputs);
  Products::Table pack_table(std::span<const Segment> segments);
  RopeLatent rope_latent(int layer, int rows) const;
  void reserve_rows(int rows);

  // This has only the shard's own heads.
  ModelSpec spec_;
  Share share_;
  DeviceSettings* settings_;
  Stream stream_;
  WeightMemory weights_;
  // The packer exists only while the model loads.
  std::optional<Packer> packer_;
  RopeTable ropes_;
  std::vector<Vector> frequencies_;  // [distinct RoPE]
  std::vector<KeyBias> key_biases_;  // [layer]
  // Each table of rotations is for one distinct RoPE and one padded size of head.
  std::map<std::pair<int, int>, const Half*> rotations_;
  KvPages pages_;
  StepIo io_;
  LaunchQueue queue_;
  Products products_;
  Router router_;
  Attention attention_;
  Recurrence recurrence_;
  Sampler sampler_;

  const StepPlan* plan_ = nullptr;
  std::vector<DeviceRow> rows_;
  UploadedWrites kv_writes_, recent_writes_;
  ListHandle<Slot> part_slots_;
  WordRange inputs_{};
  std::vector<Attention::Uploaded> for_all_, for_outputs_;  // [view]
  ListHandle<RowMove> input_moves_;
  std::map<int, ListHandle<RowMove>> tap_moves_;  // [layer]
  // The tapped hidden states start at this word of the download.
  int tap_answers_ = 0;
  // If the plan reports experts, each layer's choices start at one of these words of the download.
  std::vector<int> expert_answers_;  // [layer]
  StepResult result_;
};

}  // namespace reasoning_core::cuda
