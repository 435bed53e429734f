// As much of a JSON writer as torch's recorder needs. torch ships the recorder's source without this library.
#pragma once

#include <cstdio>
#include <map>
#include <ranges>
#include <string>
#include <tuple>

namespace nlohmann {
// The tag keeps these symbols apart from those of the real library inside torch.
inline namespace stand_in {

class json {
 public:
  json& operator[](const std::string& key) { return members_[key]; }

  template <typename Value>
  void operator=(const Value& value) { text_ = write(value); }

  std::string dump() const { return members_.empty() ? text_ : write(members_); }

 private:
  template <typename Value>
  static std::string write(const Value& value) {
    if constexpr (std::is_same_v<Value, json>) {
      return value.dump();
    } else if constexpr (std::is_same_v<Value, bool>) {
      return value ? "true" : "false";
    } else if constexpr (std::is_arithmetic_v<Value>) {
      return std::to_string(value);
    } else if constexpr (std::is_same_v<Value, std::string>) {
      return quote(value);
    } else if constexpr (std::ranges::range<Value>) {
      constexpr bool is_map = requires { typename Value::mapped_type; };
      std::string items;
      for (const auto& item : value) {
        items += items.empty() ? "" : ",";
        if constexpr (is_map) {
          items += quote(item.first) + ":" + write(item.second);
        } else {
          items += write(item);
        }
      }
      return is_map ? "{" + items + "}" : "[" + items + "]";
    } else {
      return "[" + write(std::get<0>(value)) + "," + write(std::get<1>(value)) + "]";
    }
  }

  static std::string quote(const std::string& text) {
    std::string quoted = "\"";
    for (unsigned char letter : text) {
      char piece[8];
      std::snprintf(piece, sizeof piece, letter < ' ' || letter == '"' || letter == '\\' ? "\\u%04x" : "%c", letter);
      quoted += piece;
    }
    return quoted + "\"";
  }

  std::map<std::string, json> members_;
  std::string text_;
};

}  // namespace stand_in
}  // namespace nlohmann
