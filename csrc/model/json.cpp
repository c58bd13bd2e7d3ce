#include "model/json.h"

#include <cmath>
#include <utility>

#include "base/file.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kMaxJsonBytes = std::size_t{128} << 20;
constexpr int kMaxNesting = 64;

// Returns the text with a number that is beyond any float32 in place of each bare Infinity, which
// Python writes although JSON has no such word. Copying and printing a JSON value are recursive,
// and could overflow the stack, so this checks the depth of nesting too.
std::string checked_text(std::string_view given, const std::string& source) {
  constexpr std::string_view kInfinity = "Infinity";
  std::string text(given);
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (c == '\\') ++i;
    } else if (given.substr(i).starts_with(kInfinity)) {
      text.replace(i, kInfinity.size(), "1e300   ");
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxNesting) {
      fail(ErrorCode::kModel, source, " nests deeper than the limit of ", kMaxNesting, " levels");
    }
  }
  return text;
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail(ErrorCode::kModel, source, " is UTF-16. Save it as UTF-8.");
  }
  Json value;
  try {
    value = Json::parse(checked_text(text, source));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    if (cause.find("ill-formed UTF-8") != std::string_view::npos)
      fail(ErrorCode::kModel, source, " is not UTF-8. Save it as UTF-8.");
    fail(ErrorCode::kModel, source,
         " is not valid JSON: ", cause.substr(cause.find("] ") + 2, 300));
  }
  if (!value.is_object()) fail(ErrorCode::kModel, source, " must hold a JSON object");
  return value;
}

Json read_json(const std::filesystem::path& path) {
  return parse_json(File(path).read_all(kMaxJsonBytes), path.string());
}

Json read_optional_json(const std::filesystem::path& path) {
  return file_exists(path) ? read_json(path) : Json::object();
}

Fields::Fields(const Json& object, std::string source)
    : object_(&object), source_(std::move(source)) {
  if (!object.is_object()) reject("an entry", "an object", object);
}

const Json* Fields::find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json* Fields::find_typed(const std::string& key, bool (Json::*is_type)() const noexcept,
                               const char* expected) const {
  const Json* value = find(key);
  if (value && !(value->*is_type)()) reject(key, expected, *value);
  return value;
}

Fields Fields::object(const std::string& key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find_typed(key, &Json::is_object, "an object");
  return {value ? *value : kEmpty, source_};
}

const Json& Fields::array(const std::string& key) const {
  static const Json kEmpty = Json::array();
  const Json* value = find_typed(key, &Json::is_array, "a list");
  return value ? *value : kEmpty;
}

std::optional<bool> Fields::flag(const std::string& key) const {
  const Json* value = find_typed(key, &Json::is_boolean, "true or false");
  return value ? std::optional(value->get<bool>()) : std::nullopt;
}

std::optional<double> Fields::number(const std::string& key) const {
  const Json* value = find_typed(key, &Json::is_number, "a number");
  return value ? std::optional(value->get<double>()) : std::nullopt;
}

std::optional<std::string> Fields::text(const std::string& key) const {
  const Json* value = find_typed(key, &Json::is_string, "a string");
  return value ? std::optional(value->get<std::string>()) : std::nullopt;
}

std::optional<int> Fields::integer(const std::string& key, int low, int high) const {
  const Json* value = find(key);
  return value ? std::optional(as_integer(*value, key, low, high)) : std::nullopt;
}

int Fields::as_integer(const Json& value, const std::string& what, int low, int high) const {
  if (value.is_number()) {
    const auto number = value.get<double>();
    if (number >= low && number <= high && number == std::floor(number)) {
      return static_cast<int>(number);
    }
  }
  reject(what, concat("a whole number from ", low, " to ", high), value);
}

void Fields::require_if_given(const std::string& key, const Json& supported) const {
  const Json* value = find(key);
  if (value && *value != supported) reject(key, supported.dump() + " in this engine", *value);
}

void Fields::reject(const std::string& key, const std::string& expected, const Json& value) const {
  fail(ErrorCode::kModel, source_, ": ", key, " must be ", expected, ", got ",
       value.dump(-1, ' ', true).substr(0, 80));
}

}  // namespace reasoning_core
