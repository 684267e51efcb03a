pushmesh_layer(ops
  SOURCES
    barrier/barriers.cc
    collective/admission.cc collective/collective.cc collective/collectives.cc
    collective/membership.cc collective/description.cc collective/epochs.cc collective/execution.cc
    collective/group.cc collective/coordinator.cc collective/coordinator_report.cc collective/loans.cc
    collective/group_op.cc collective/validate.cc collective/point_to_point.cc collective/messages.cc
    collective/plan.cc collective/planner.cc collective/reductions.cc
    exchange/call.cc exchange/client.cc exchange/push_pull.cc
    exchange/intake.cc exchange/request.cc exchange/reservations.cc exchange/response.cc
    exchange/offers.cc exchange/server.cc exchange/server_report.cc exchange/slots.cc
  USES pushmesh_engine)

add_subdirectory(store)
