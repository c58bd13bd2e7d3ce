// This header reads the JSON files of a model folder. A file with invalid contents throws kModel,
// with a message that names the file.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/fail.h"

namespace reasoning_core {

using Json = nlohmann::json;

// Parses `text`, whose top level must be an object. `source` names the file in error messages.
Json parse_json(std::string_view text, const std::string& source);
Json read_json(const std::filesystem::path& path);
// Works like read_json(), but returns an empty object if the file does not exist.
Json read_optional_json(const std::filesystem::path& path);

// Fields reads typed values from one JSON object, which must outlive it. A value of the wrong type
// or range throws an error that names the file and the key. A null value counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string source);

  const std::string& source() const { return source_; }
  // Returns whether the object has the key, even if its value is null.
  bool has_key(const std::string& key) const { return object_->contains(key); }
  // Returns the key's value, or null if it is absent.
  const Json* find(const std::string& key) const;
  // Returns the nested object at `key`, or an empty object if the key is absent.
  Fields object(const std::string& key) const;
  // Returns the array at `key`, or an empty array if the key is absent.
  const Json& array(const std::string& key) const;
  const Json& json() const { return *object_; }

  std::optional<bool> flag(const std::string& key) const;
  std::optional<double> number(const std::string& key) const;
  std::optional<int> integer(const std::string& key, int low, int high) const;
  std::optional<std::string> text(const std::string& key) const;
  // Returns `value` if it is a whole number from `low` to `high`, and otherwise throws an error
  // that calls the value `what`.
  int as_integer(const Json& value, const std::string& what, int low, int high) const;

  // Returns the value that one of the methods above read for `key`, and throws if it was absent.
  template <class T>
  T required(const std::optional<T>& value, const std::string& key) const {
    if (!value) fail(ErrorCode::kModel, source_, " has no \"", key, "\"");
    return *value;
  }
  // Throws if the key has any other value than the one that is supported.
  void require_if_given(const std::string& key, const Json& supported) const;
  // Throws an error which says that `key` must be `expected`, and quotes the start of `value`.
  [[noreturn]] void reject(const std::string& key, const std::string& expected,
                           const Json& value) const;

 private:
  const Json* find_typed(const std::string& key, bool (Json::*is_type)() const noexcept,
                         const char* expected) const;

  const Json* object_;
  std::string source_;
};

}  // namespace reasoning_core
