// Finds the tensors of a quantised matrix, under the names and in the layout that its publisher's
// library gave them. docs/models.md lists the formats.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "model/quantised_matrix.h"
#include "model/stored_tensor.h"

namespace reasoning_core {

// Returns a tensor which shows that a matrix is quantised, or nothing if it was left in floats.
// `stem` is the matrix's name without ".weight". A scale alone counts, so that floats are never
// taken for the weights when they are only codes.
std::optional<StoredTensor> sign_of_quantisation(const StoredTensors& tensors,
                                                 const std::string& stem);

class WholeTensors;

class QuantisedReader {
 public:
  explicit QuantisedReader(Quantisation quantisation);

  // Throws an error that names the file and the tensor, if one does not fit the others or the
  // config.
  QuantisedMatrix find(const StoredTensors& tensors, const std::string& stem, int outputs,
                       int inputs) const;

 private:
  Quantisation quantisation_;
  std::shared_ptr<WholeTensors> whole_tensors_;
};

}  // namespace reasoning_core
