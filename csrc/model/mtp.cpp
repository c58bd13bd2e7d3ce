#include "model/mtp.h"

#include "base/fail.h"
#include "model/family.h"

namespace reasoning_core {
namespace {

std::string prefix_of_head(const ModelSpec& target) {
  const char* own = family_of(target).tensors.mtp.prefix;
  return own ? own : concat("model.layers.", target.layer_count(), ".");
}

}  // namespace

bool has_mtp_head(const ModelSpec& target, const TensorSource& source) {
  return target.mtp_layer &&
         source.contains(prefix_of_head(target) + family_of(target).tensors.mtp.projection);
}

MtpHead find_mtp_head(const ModelSpec& target, const Weights& target_weights,
                      const TensorSource& source) {
  if (!target.mtp_layer) fail(ErrorCode::kModel, "the model has no MTP head");
  const std::string prefix = prefix_of_head(target);
  MtpHead head{.spec = target, .weights = {}};
  head.spec.layers = {*target.mtp_layer};
  head.spec.mtp_layer.reset();

  const int hidden = target.hidden_size;
  Weights& weights = head.weights;
  TensorLoader loader(source, weights.inventory);
  const LayerTensors& tensors = family_of(target).tensors;
  const MtpNames& names = tensors.mtp;
  const auto norm = [&](const char* name) {
    return loader.vector(prefix + name, hidden).plus(tensors.norm_offset);
  };
  weights.layers = {
      find_layer(loader, prefix + names.layer, head.spec.layers.front(), hidden, tensors)};
  const Tensor both = loader.matrix(prefix + names.projection, hidden, 2 * hidden);
  weights.mtp = {.target_final_norm = target_weights.final_norm,
                 .embedding_norm = norm(names.embedding_norm),
                 .hidden_norm = norm(names.hidden_norm),
                 .from_embedding = {both.some_columns(0, hidden)},
                 .from_hidden = {both.some_columns(hidden, hidden)}};
  weights.final_norm = norm(names.final_norm);
  // The head was trained with the model's own two matrices, of which a checkpoint may hold copies.
  weights.embedding = target_weights.embedding;
  weights.head = target_weights.head;
  return head;
}

}  // namespace reasoning_core
