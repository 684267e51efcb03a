# A library for each, so that the calls within one protocol are compiled together.
pushmesh_layer(exchange
  SOURCES exchange/call.cc exchange/client.cc exchange/intake.cc
          exchange/request.cc exchange/server.cc exchange/server_answers.cc
          exchange/server_report.cc
  USES pushmesh_engine)

pushmesh_layer(ops
  SOURCES
    collective/admission.cc collective/agreement.cc collective/barrier.cc collective/butterfly.cc
    collective/collective.cc collective/collective_arguments.cc collective/collectives.cc
    collective/collectives_servers.cc collective/description.cc collective/epochs.cc
    collective/execution.cc collective/execution_partners.cc collective/group.cc
    collective/group_op.cc collective/hosts.cc collective/messages.cc collective/movements.cc
    collective/negotiator.cc collective/negotiator_failures.cc collective/negotiator_report.cc
    collective/plan.cc collective/planner.cc collective/point_to_point.cc collective/reductions.cc
    collective/reservation.cc collective/summary.cc collective/tensor_segments.cc
  USES pushmesh_exchange)

pushmesh_layer(pool
  SOURCES pool/drain.cc pool/server_pool.cc
  USES pushmesh_engine)

add_subdirectory(rma)
add_subdirectory(store)
