#include "base/launchers.h"
#include "base/parse.h"
#include "base/token_file.h"
#include "handles.h"

using namespace pushmesh;
using namespace pushmesh::capi;

namespace {

const char* option_field(uint64_t index, const char* OptionInfo::* field) {
  return index < option_table().size() ? option_table()[index].*field : nullptr;
}

}  // namespace

Settings capi::resolve(const pushmesh_config* config, Role role) {
  Options options;
  if (config != nullptr) {
    const std::scoped_lock lock(config->mutex);
    options = config->options;
  }
  const Environment environment = process_environment();
  Settings settings = options.resolve(role, environment, process_ancestry);
  // A job of one has nobody to admit, and mpirun brings a token of its own.
  if (!settings.scheduler.empty() && settings.scheduler != posted_through_mpirun) {
    load_token(environment, settings);
  }
  return settings;
}

pushmesh_status pushmesh_config_create(pushmesh_config** config, pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_config*& result = output(config, "config");
    result = new pushmesh_config;
  });
}

pushmesh_status pushmesh_config_set(pushmesh_config* config, const char* name, const char* value,
                                    pushmesh_error** error) {
  return guarded(error, [&] {
    pushmesh_config& target = require(config, "config");
    const std::scoped_lock lock(target.mutex);
    target.options.set(&require(name, "name"),
                       value == nullptr ? std::nullopt : std::optional<std::string_view>(value));
  });
}

void pushmesh_config_release(pushmesh_config* config) { delete config; }

uint64_t pushmesh_option_count() { return option_table().size(); }

const char* pushmesh_option_name(uint64_t index) { return option_field(index, &OptionInfo::name); }

const char* pushmesh_option_default(uint64_t index) {
  return option_field(index, &OptionInfo::default_value);
}

const char* pushmesh_option_help(uint64_t index) { return option_field(index, &OptionInfo::help); }

pushmesh_status pushmesh_size_parse(const char* text, uint64_t* bytes, pushmesh_error** error) {
  return guarded(error, [&] { require(bytes, "bytes") = parse_size(&require(text, "text")); });
}
