#include <jit/ops.hpp>
#include <nlohmann/json.hpp>

#include "compiler/spec/words.hpp"

namespace jit {
namespace {

using nlohmann::json;

// What is left alone comes to null, and is left out. As members, the overloads can all call each other.
struct Writer {
  static json of(DType dtype) { return name_of(dtype); }

  template <class T>
  static json of(const T& value) {
    if constexpr (requires { T::kKeys; }) {
      return value.visit_fields(
          [](const auto&... fields) { return object(split_list(T::kKeys), {of(fields)...}); });
    } else {
      return value;
    }
  }

  static json of(const Size& size) {
    return std::visit([](const auto& held) { return json(held); }, size);
  }

  static json of(const Block& block) {
    return block == Block() ? json() : std::visit([](const auto& held) { return json(held); }, block);
  }

  template <class T>
  static json of(const std::optional<T>& value) {
    return value ? of(*value) : json();
  }

  template <class T>
  static json of(const std::vector<T>& items) {
    json list;
    for (const T& item : items) list.push_back(of(item));
    return list;
  }

  template <class T>
  static json of(const std::map<std::string, T>& named) {
    json result;
    for (const auto& [name, value] : named) result[name] = of(value);
    return result;
  }

  static json object(const Words& keys, const std::vector<json>& values) {
    json result = json::object();
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!values[i].is_null()) result[keys[i]] = values[i];
    }
    return result;
  }
};

Spec parse(const char* op, json members) {
  members["op"] = op;
  return Spec::parse(members.dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

QuantizeSpec::operator Spec() const { return parse("quantize", Writer::of(*this)); }
DequantizeSpec::operator Spec() const { return parse("dequantize", Writer::of(*this)); }
ClearRowsSpec::operator Spec() const { return parse("clear_rows", Writer::of(*this)); }
AmaxSpec::operator Spec() const { return parse("amax", Writer::of(*this)); }
DelayedUpdateSpec::operator Spec() const { return parse("delayed_update", Writer::of(*this)); }
Pack4Spec::operator Spec() const { return parse("pack4", Writer::of(*this)); }
MoeSpec::operator Spec() const { return parse("moe", Writer::of(*this)); }
RouteSpec::operator Spec() const { return parse("route", Writer::of(*this)); }
KvWriteSpec::operator Spec() const { return parse("kv_write", Writer::of(*this)); }
KvGatherSpec::operator Spec() const { return parse("kv_gather", Writer::of(*this)); }
AttentionSpec::operator Spec() const { return parse("attention", Writer::of(*this)); }

GemmSpec::operator Spec() const {
  json members = Writer::of(*this);
  if (!b_parts.empty() && members["b"].empty()) {  // With both, the parser refuses b_parts.
    members["b"] = members["b_parts"];
    members.erase("b_parts");
    if (members["b_scale"].empty()) members.erase("b_scale");
  }
  return parse("gemm", members);
}

}  // namespace jit
