#include <nlohmann/json.hpp>

#include "base/network.h"
#include "base/threads.h"
#include "boundary.h"
#include "cuda/support.h"
#include "transport/connector.h"

using namespace pushmesh;
using namespace pushmesh::capi;

const char* pushmesh_version() { return PUSHMESH_VERSION; }

uint64_t pushmesh_clock_ns() { return clock_ns(); }

pushmesh_status pushmesh_system_report(char** json, pushmesh_error** error) {
  return guarded(error, [&] {
    char*& result = output(json, "json");
    using Json = nlohmann::ordered_json;
    Json report{{"version", PUSHMESH_VERSION},
                {"protocol", protocol_version},
                {"cores", usable_cores()},
                {"interfaces", Json::array()},
                {"transports", Json::array()}};
    for (const Interface& interface : list_interfaces()) {
      report["interfaces"].push_back(
          {{"name", interface.name}, {"addresses", interface.addresses}});
    }
    for (const auto& [name, available, details] : report_transports()) {
      report["transports"].push_back(
          {{"name", name}, {"available", available}, {"details", details}});
    }
    const cuda::Report gpus = cuda::report();
    report["cuda"] = {
        {"built", gpus.built}, {"available", gpus.available}, {"details", gpus.details}};
    result = hand_over(report.dump(-1, ' ', false, Json::error_handler_t::replace));
  });
}

void pushmesh_string_release(char* string) { delete[] string; }
