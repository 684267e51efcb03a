# A library for each, so that the calls within one protocol are compiled together.
pushmesh_layer(exchange
  SOURCES exchange/call.cc exchange/client.cc exchange/intake.cc
          exchange/request.cc exchange/server.cc exchange/server_report.cc

  USES pushmesh_engine)

pushmesh_layer(ops
  SOURCES
    collective/collective.cc collective/collectives.cc collective/coordinator.cc
    collective/coordinator_report.cc collective/description.cc collective/epochs.cc
    collective/group.cc collective/group_op.cc collective/messages.cc
    collective/admission.cc collective/execution.cc collective/point_to_point.cc
 collective/plan.cc collective/reductions.cc
  USES pushmesh_exchange)

add_subdirectory(store)
