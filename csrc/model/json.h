#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/fail.h"

namespace reasoning_core {

using Json = nlohmann::json;

// `source` names the file in messages. The top level must be an object.
Json parse_json(std::string_view text, const std::string& source);
Json read_json(const std::filesystem::path& path);
// An empty object if there is no such file.
Json read_optional_json(const std::filesystem::path& path);

// Typed reads from one JSON object, with errors that name the file and the key. A null value
// counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string source);

  const std::string& source() const { return source_; }
  bool has_key(const std::string& key) const { return object_->contains(key); }
  const Json* find(const std::string& key) const;
  // Empty if absent.
  Fields object(const std::string& key) const;
  // An empty array if absent.
  const Json& array(const std::string& key) const;
  const Json& json() const { return *object_; }

  std::optional<bool> flag(const std::string& key) const;
  std::optional<double> number(const std::string& key) const;
  std::optional<int> integer(const std::string& key, int low, int high) const;
  std::optional<std::string> text(const std::string& key) const;
  int as_integer(const Json& value, const std::string& what, int low, int high) const;

  template <class T>
  T required(const std::optional<T>& value, const std::string& key) const {
    if (!value) fail(ErrorCode::kModel, source_, " has no \"", key, "\"");
    return *value;
  }
  [[noreturn]] void reject(const std::string& key, const std::string& expected,
                           const Json& value) const;

 private:
  const Json* find_typed(const std::string& key, bool (Json::*is_type)() const noexcept,
                         const char* expected) const;

  const Json* object_;
  std::string source_;
};

}  // namespace reasoning_core
