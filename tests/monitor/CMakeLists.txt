pushmesh_test(monitor SOURCES monitor_test.cc USES pushmesh_monitor)
