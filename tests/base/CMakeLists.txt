add_library(fake_hosts OBJECT fake_hosts.cc)
target_include_directories(fake_hosts PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_options(fake_hosts INTERFACE LINKER:--wrap=getaddrinfo)

pushmesh_test(base
  SOURCES network_test.cc options_test.cc threads_test.cc token_file_test.cc values_test.cc
  USES pushmesh_base fake_hosts)
