pushmesh_layer(monitor
  SOURCES json.cc metrics.cc overview.cc report.cc responder.cc stragglers.cc table.cc
          timeline.cc
  USES pushmesh_base pushmesh_wire nlohmann_json::nlohmann_json)
