#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include <jit/jit.hpp>
#include <nlohmann/json.hpp>

#include "arena.hpp"

// A Hugging Face folder that holds a Llama in bfloat16: config.json, and one or more safetensors files.
class Checkpoint {
 public:
  using json = nlohmann::json;

  explicit Checkpoint(const std::filesystem::path& folder) {
    std::ifstream text(folder / "config.json");
    if (!text) throw jit::InputError(folder.string() + " has no config.json");
    config = json::parse(text);
    config.update(config.value("rope_parameters", json::object()));
    const json supported = {{"model_type", "llama"}, {"hidden_act", "silu"},   {"attention_bias", false},
                            {"mlp_bias", false},     {"rope_type", "default"}, {"rope_scaling", nullptr}};
    for (const auto& [key, value] : supported.items()) {
      if (config.value(key, value) != value)
        throw jit::InputError("config.json: " + key + " is " + config[key].dump() + ": expected " +
                              value.dump());
    }
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      if (file.path().extension() == ".safetensors") list_tensors(file);
    }
  }

  jit::Tensor read(const std::string& name, const std::vector<std::int64_t>& shape, Arena& arena) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) throw jit::InputError("the checkpoint has no tensor " + name);
    const auto& [file, start, entry] = found->second;
    if (entry.at("dtype") != "BF16" || entry.at("shape") != shape)
      throw jit::InputError(name + " is " + entry.dump() + ": expected BF16 " + json(shape).dump());
    std::streamsize bytes = 2;
    for (const std::int64_t extent : shape) bytes *= extent;
    void* data = arena.take(bytes);
    std::ifstream in(file, std::ios::binary);
    in.seekg(start + entry.at("data_offsets").at(0).get<std::streamoff>());
    if (!in.read(static_cast<char*>(data), bytes)) throw jit::InputError(file.string() + " is cut short");
    return {data, jit::DType::bf16, shape};
  }

  json config;

 private:
  struct Entry {
    std::filesystem::path file;
    std::streamoff start;  // Of the file's data.
    json entry;
  };

  void list_tensors(const std::filesystem::path& file) {
    std::ifstream in(file, std::ios::binary);
    std::uint64_t length = 0;
    if (!in.read(reinterpret_cast<char*>(&length), sizeof length) || length > file_size(file) - sizeof length)
      throw jit::InputError(file.string() + " is not a safetensors file");
    std::string text(length, '\0');
    in.read(text.data(), std::ssize(text));
    const json header = json::parse(text);
    for (const auto& [name, entry] : header.items()) entries_[name] = {file, in.tellg(), entry};
  }

  std::map<std::string, Entry> entries_;
};
