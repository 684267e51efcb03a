#include "base/options.h"

#include <gmock/gmock.h>

#include <tuple>

#include "base/failure.h"
#include "base/launchers.h"
#include "base/text.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

/// Resolves "NAME=value option=value ...": capitals are variables, and the rest arguments.
/// Each " | " starts a child process, which inherits the variables before it.
Settings resolve(Role role, const std::string& words) {
  Options options;
  Environment environment;
  std::vector<Environment> ancestry;
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const std::string name = word.substr(0, word.find('='));
    if (word == "|") {
      ancestry.insert(ancestry.begin(), environment);
    } else if (name == normalize(name)) {
      options.set(name, word.substr(name.size() + 1));
    } else {
      environment[name] = word.substr(name.size() + 1);
    }
  }
  ancestry.insert(ancestry.begin(), environment);
  return options.resolve(role, environment, [&] { return ancestry; });
}

std::string error(Role role, const std::string& words) {
  return failure_of([&] { resolve(role, words); });
}

/// "rank/workers+servers", with ? for what is unset.
std::string layout(Role role, const std::string& words) {
  const Settings settings = resolve(role, "scheduler=a:1 " + words);
  const auto show = [](auto value) { return value ? std::to_string(*value) : "?"; };
  return show(settings.rank) + "/" + show(settings.workers) + "+" + show(settings.servers);
}

TEST(Options, AWorkerWithNoneIsAJobOfOne) {
  for (const char* words :
       {"", "PUSHMESH_RANK= PUSHMESH_SCHEDULER= RANK= WORLD_SIZE=", "host_scheduler=1",
        "RANK=0 WORLD_SIZE=1 MASTER_ADDR=a", "workers=1 RANK=3 WORLD_SIZE=4 MASTER_ADDR=a",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8"}) {
    const Settings settings = resolve(Role::worker, words);
    EXPECT_EQ(std::tie(settings.scheduler, settings.host_scheduler, settings.rank, settings.workers,
                       settings.servers),
              std::make_tuple("", false, 0, 1, 0))
        << words;
  }
}

TEST(Options, OthersAreToldToSetAScheduler) {
  EXPECT_THAT(error(Role::server, ""), HasSubstr("PUSHMESH_SCHEDULER"));
  EXPECT_THAT(error(Role::scheduler, ""), HasSubstr("PUSHMESH_SCHEDULER"));
  for (const char* words : {"workers=2", "servers=1", "rank=1", "workers=2 MASTER_ADDR=a"}) {
    EXPECT_THAT(error(Role::worker, words), HasSubstr("PUSHMESH_SCHEDULER")) << words;
  }
  EXPECT_THAT(error(Role::worker, "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2"),
              HasSubstr("from OMPI_COMM_WORLD_SIZE"));
}

TEST(Options, ArgumentsComeBeforeVariablesAndLaunchers) {
  const std::string launcher = "DMLC_PS_ROOT_URI=::1 DMLC_PS_ROOT_PORT=3 MASTER_ADDR=d ";
  EXPECT_EQ(resolve(Role::server, launcher + "PUSHMESH_SCHEDULER=b:2 scheduler=a:1").scheduler,
            "a:1");
  EXPECT_EQ(resolve(Role::server, launcher + "PUSHMESH_SCHEDULER=b:2").scheduler, "b:2");
  EXPECT_EQ(resolve(Role::server, launcher).scheduler, "[::1]:3");
}

TEST(Options, ATokenFileThatComesWithASchedulerComesBeforeTheVariablesToken) {
  const std::string job = "PUSHMESH_SCHEDULER=b:2 PUSHMESH_TOKEN=secret ";
  EXPECT_EQ(resolve(Role::server, job + "scheduler=a:1 token_file=f").token, "");
  EXPECT_EQ(resolve(Role::server, job + "scheduler=a:1 token_file=f token=t").token, "t");
  EXPECT_EQ(resolve(Role::server, job + "scheduler=a:1").token, "secret");
  EXPECT_EQ(resolve(Role::server, job + "token_file=f").token, "secret");
}

TEST(Options, TakeValuesAsPeopleTypeThem) {
  Options options;
  options.set(" Peer-Timeout ", " 30 ms ");
  options.set("TRANSPORT", " TCP ");
  options.set("token", " SeCret ");
  options.set("spin", "1s");
  options.set("spin", std::nullopt);
  const Settings settings = options.resolve(Role::worker, {{"PUSHMESH_TEAM", "Blue"},
                                                           {"PUSHMESH_INTERFACE", "enP1s0"},
                                                           {"PUSHMESH_TIMEOUT", "None"},
                                                           {"PUSHMESH_PREFETCH", "25MiB"},
                                                           {"PUSHMESH_TRACE", "True"},
                                                           {"PUSHMESH_LOG_LEVEL", "DEBUG"}});
  EXPECT_EQ(std::tie(settings.transport, settings.token, settings.team, settings.interface),
            std::make_tuple("tcp", "SeCret", "Blue", "enP1s0"));
  EXPECT_EQ(settings.peer_timeout, 30ms);
  EXPECT_EQ(settings.timeout, forever);
  EXPECT_EQ(settings.spin, Settings().spin);
  EXPECT_EQ(settings.prefetch, 25 << 20);
  EXPECT_TRUE(settings.trace);
  EXPECT_EQ(settings.log_level, LogLevel::debug);
}

TEST(Options, NcclsVariablesAreDefaults) {
  const auto network = [](const std::string& words) {
    const Settings settings = resolve(Role::worker, words);
    return fmt::format("{} {} {} {} {} {} {}", settings.nccl_ib_hca.entries.size(),
                       settings.nccl_ib_gid_index.value_or(-1), settings.rdma_traffic_class,
                       settings.rdma_service_level, settings.rdma_pkey_index,
                       settings.rdma_ack_timeout, settings.rdma_retries);
  };
  const std::string site =
      "NCCL_IB_HCA=a,b:1, NCCL_IB_GID_INDEX=3 NCCL_IB_TC=0x6a NCCL_IB_SL=5 NCCL_IB_PKEY=300 "
      "NCCL_IB_TIMEOUT=19 NCCL_IB_RETRY_CNT=4 ";
  EXPECT_EQ(network(site), "2 3 106 5 300 19 4");
  EXPECT_EQ(network(site + "rdma_devices=auto PUSHMESH_RDMA_GID_INDEX=auto rdma_traffic_class=0 "
                           "NCCL_IB_SL=wrong rdma_service_level=1 rdma_pkey_index=2 "
                           "rdma_ack_timeout=1 rdma_retries=0"),
            "0 -1 0 1 2 18 0");
  EXPECT_EQ(network("NCCL_IB_HCA= NCCL_IB_GID_INDEX=-1 NCCL_IB_TC=-1 NCCL_IB_SL=-1"),
            "0 -1 0 0 0 20 7");
  EXPECT_EQ(network("NCCL_IB_TIMEOUT=32 NCCL_IB_RETRY_CNT=13"), "0 -1 0 0 0 20 7");
  EXPECT_EQ(network("NCCL_IB_TIMEOUT=22"), network(""));
  EXPECT_EQ(network("NCCL_IB_TIMEOUT=0"), network(""));
  EXPECT_EQ(network(R"(NCCL_IB_HCA="a:1,b:1" NCCL_IB_TC='106' NCCL_IB_GID_INDEX="")"),
            "2 -1 106 0 0 20 7");
  EXPECT_EQ(network("rdma_ack_timeout=4"), network(""));
  EXPECT_FALSE(resolve(Role::worker, "NCCL_IB_ECE_ENABLE=0").rdma_ece);
  EXPECT_TRUE(resolve(Role::worker, "NCCL_IB_ECE_ENABLE=0 rdma_ece=true").rdma_ece);
  EXPECT_EQ(network("rdma_ack_timeout=inf"), "0 -1 0 0 0 0 7");
}

TEST(Options, NcclsVariablesThatCannotBeReadAreOnlyNoted) {
  const auto error = [](const std::string& words) {
    return resolve(Role::worker, words).nccl_error;
  };
  EXPECT_THAT(error("NCCL_IB_TC=106,106"),
              HasSubstr(R"(NCCL_IB_TC: "106,106" is not a whole number)"));
  EXPECT_EQ(
      error("NCCL_IB_SL=16"),
      R"(NCCL_IB_SL: "16" is more than 15; correct it, or set the option rdma_service_level)");
  EXPECT_THAT(error("NCCL_IB_HCA=a:1;b:1"), HasSubstr(R"(NCCL_IB_HCA: "1;b")"));
  EXPECT_EQ(error("NCCL_IB_GID_INDEX=auto rdma_gid_index=auto"), "");
}

TEST(Options, GpuDirectIsASwitchWithTwoMoreValues) {
  EXPECT_EQ(resolve(Role::worker, "gpudirect=auto").gpudirect, Settings().gpudirect);
  EXPECT_EQ(resolve(Role::worker, "gpudirect=False").gpudirect, GpuDirect::off);
  EXPECT_EQ(resolve(Role::worker, "gpudirect=1").gpudirect, GpuDirect::on);
  EXPECT_EQ(resolve(Role::worker, "gpudirect=force").gpudirect, GpuDirect::force);
}

TEST(Options, ErrorsNameTheirSource) {
  const std::map<std::string, std::string> errors{
      {"wokrers=2", R"("wokrers" is not an option; did you mean "workers"?)"},
      {"PUSHMESH_WORKER=2", "PUSHMESH_WORKER is not an option; did you mean PUSHMESH_WORKERS?"},
      {"PUSHMESH_rank=2", "did you mean PUSHMESH_RANK?"},
      {"PUSHMESH_SHEDULAR=a:1", "did you mean PUSHMESH_SCHEDULER?"},
      {"transport=udp", R"(option transport: "udp" is none of auto, shm, tcp, rdma)"},
      {"PUSHMESH_TIMEOUT=nan", "PUSHMESH_TIMEOUT: \"nan\""},
      {"join_timeout=-1", "option join_timeout"},
      {"peer_timeout=0", "option peer_timeout"},
      {"workers=-1", "option workers"},
      {"gpudirect=near", R"(option gpudirect: "near" is none of off, auto, on, force)"},
      {"rdma_retries=8", "option rdma_retries"},
      {"rdma_ack_timeout=0", "option rdma_ack_timeout"},
      {"team=" + std::string(256, 'x'), "256 bytes"},
      {"scheduler=a:1 workers=2 rank=2", "rank=2 is out of range with workers=2"},
      {"scheduler=a:0", "port 0"},
      {"RANK=4 WORLD_SIZE=4", "RANK: \"4\""},
      {"DMLC_PS_ROOT_URI=a", "DMLC_PS_ROOT_PORT"},
      {"DMLC_PS_ROOT_URI=a/b DMLC_PS_ROOT_PORT=1", "DMLC_PS_ROOT_URI: \"a/b\""}};
  for (const auto& [words, message] : errors) {
    EXPECT_THAT(error(Role::worker, words), HasSubstr(message));
  }
  EXPECT_THAT(error(Role::server, "scheduler=a:1 servers=0"), HasSubstr("servers=0"));
}

TEST(Options, AMisspeltTokenIsNotEchoed) {
  for (const char* words : {"tokn=hunter2", "PUSHMESH_TOKN=hunter2"}) {
    EXPECT_THAT(error(Role::worker, words),
                testing::AllOf(HasSubstr("did you mean"), testing::Not(HasSubstr("hunter2"))));
  }
}

TEST(Options, LeaveOtherVariablesAlone) {
  EXPECT_EQ(error(Role::worker,
                  "PUSHMESH_ROLE=worker PUSHMESH_TESTS=1 PUSHMESH_HOME=/ PUSHMESH_SCHEDULER_PORT=1 "
                  "PUSHMESH_WORKER="),
            "(no error)");
}

TEST(Launchers, GiveRankAndSizeTogether) {
  const std::string slurm = "SLURM_PROCID=5 SLURM_NTASKS=6 ";
  const std::string mpi = slurm + "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 ";
  EXPECT_EQ(layout(Role::worker, slurm), "5/6+?");
  EXPECT_EQ(layout(Role::worker, slurm + "SLURM_STEP_NUM_TASKS=7"), "5/7+?");
  EXPECT_EQ(layout(Role::worker, slurm + "PMI_RANK=1 PMI_SIZE=8"), "1/8+?");
  EXPECT_EQ(layout(Role::worker, mpi), "3/4+?");
  EXPECT_EQ(layout(Role::worker, mpi + "| RANK=1 WORLD_SIZE=2"), "1/2+?");
  EXPECT_EQ(layout(Role::worker, mpi + "RANK=1"), "3/4+?");
  EXPECT_EQ(layout(Role::worker, mpi + "PUSHMESH_RANK=1"), "1/?+?");
  EXPECT_EQ(layout(Role::worker, mpi + "workers=4 servers=2"), "3/4+2");
  EXPECT_EQ(layout(Role::worker, mpi + "workers=2 servers=2"), "?/2+2");
}

TEST(Launchers, TheOneThatStartedTheProcessWins) {
  const std::string mpi = " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 ";
  const std::string srun = " SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 ";
  const std::string torchrun = " RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none ";
  for (const std::string& stale :
       {torchrun, std::string("RANK=0 WORLD_SIZE=1"), std::string("RANK=x WORLD_SIZE=9"),
        std::string("DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=0"), std::string("PMI_RANK=0 PMI_SIZE=1")}) {
    EXPECT_EQ(layout(Role::worker, fmt::format("{} |{}", stale, mpi)), "3/4+?") << stale;
    EXPECT_EQ(layout(Role::worker, fmt::format("{} |{}| A=wrapper", stale, srun)), "5/6+?")
        << stale;
  }
  EXPECT_EQ(layout(Role::worker, mpi + "|" + srun), "5/6+?");
  EXPECT_EQ(layout(Role::worker, srun + "|" + mpi), "3/4+?");
  EXPECT_EQ(layout(Role::worker, srun + "|" + torchrun), "0/1+?");
  EXPECT_EQ(layout(Role::worker, srun + "| RANK=9 WORLD_SIZE=12"), "9/12+?");
  EXPECT_EQ(layout(Role::worker, srun + "| DMLC_NUM_WORKER=1 BYTEPS_LOCAL_RANK=0"), "0/1+?");
  EXPECT_EQ(layout(Role::worker, srun + "RANK=5 WORLD_SIZE=6"), "5/6+?");
  EXPECT_EQ(layout(Role::worker, srun + "| RANK=-1 WORLD_SIZE=1"), "5/6+?");
}

TEST(Launchers, ADisagreementThatCannotBeSettledIsAnError) {
  const std::string mpi = "scheduler=a:1 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 ";
  for (const char* other : {"RANK=0 WORLD_SIZE=1", "RANK=1 WORLD_SIZE=2", "| RANK=0 WORLD_SIZE=1",
                            "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none", "DMLC_NUM_WORKER=1"}) {
    EXPECT_THAT(error(Role::worker, mpi + other),
                testing::AllOf(HasSubstr("disagree"), HasSubstr("OMPI_COMM_WORLD_SIZE=4")))
        << other;
    EXPECT_EQ(layout(Role::worker, mpi + other + " rank=1 workers=3").substr(0, 3), "1/3") << other;
    EXPECT_EQ(resolve(Role::worker, mpi + other + " workers=1").workers, 1) << other;
  }
}

TEST(Launchers, SlurmsOwnStepsAreNoTasks) {
  const std::string job =
      "SLURM_JOB_ID=4026531841 SLURM_PROCID=0 SLURM_NTASKS=8 "
      "SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_ID=";
  for (const char* step : {"4294967290", "4294967291", "4294967292", "-6"}) {
    const Settings shell = resolve(Role::worker, job + step);
    EXPECT_EQ(std::tie(shell.scheduler, shell.workers), std::make_tuple("", 1)) << step;
    EXPECT_THAT(resolve(Role::worker, job + step + " | PMI_RANK=1 PMI_SIZE=2").scheduler,
                testing::StartsWith("n1:"));
  }
  EXPECT_EQ(resolve(Role::worker, job + "3").workers, 8);
}

TEST(Launchers, NameTheJobAfterTheRun) {
  const auto name = [](const std::string& words, Role role = Role::worker) {
    return resolve(role, words).job_name;
  };
  const std::string torchrun =
      "WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=35000 TORCHELASTIC_RUN_ID=x ";
  const std::string srun = "MASTER_ADDR=a SLURM_JOB_ID=7 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 ";
  for (const std::string meeting : {"RANK=0 ", "RANK=0 scheduler=b:1 "}) {
    const std::string ours = name(torchrun + meeting);
    EXPECT_EQ(ours, name(torchrun + meeting + "RANK=1 MASTER_ADDR=a.example"));
    EXPECT_FALSE(same_job(ours, name(torchrun + meeting + "MASTER_PORT=55000")));
    EXPECT_FALSE(same_job(ours, name(torchrun + meeting + "TORCHELASTIC_RUN_ID=y")));
    EXPECT_TRUE(same_job(ours, name(meeting + "MASTER_ADDR=a MASTER_PORT=35000", Role::server)));
    EXPECT_TRUE(same_job(ours, name(torchrun + meeting + "TORCHELASTIC_RUN_ID=y elastic=1")));
    EXPECT_TRUE(same_job(name(torchrun + meeting + "job_name=mine"), "mine"));
    EXPECT_FALSE(same_job(name(torchrun + meeting + "job_name=mine"), "min"));
  }
  const std::string mine = torchrun + "RANK=0 job_name=mine ";
  EXPECT_FALSE(same_job(name(mine), name(mine + "MASTER_PORT=36000")));
  EXPECT_TRUE(
      same_job(name(mine), name("MASTER_ADDR=a MASTER_PORT=35000 job_name=mine", Role::server)));
  EXPECT_THROW(name("job_name=mine/2"), Error);
  EXPECT_THROW(name(srun + "SLURM_STEP_ID=0 PMI_RANK=0 PMI_SIZE=1"), Error) << "one is stale";
  EXPECT_EQ(resolve(Role::worker, mine + "DMLC_NUM_SERVER=0").workers, 2);
  EXPECT_FALSE(same_job(name(srun + "SLURM_STEP_ID=0"), name(srun + "SLURM_STEP_ID=1")));
}

TEST(Launchers, AJobOnOneHostMeetsOnLoopback) {
  const std::string job = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=node1 LOCAL_WORLD_SIZE=";
  EXPECT_EQ(resolve(Role::worker, job + "2").scheduler, "localhost:19500");
  for (const char* more : {"1", "2 servers=1", "2 elastic=1", "2 teams=2", "2 host_scheduler=0"}) {
    EXPECT_EQ(resolve(Role::worker, job + more).scheduler, "node1:19500") << more;
  }
}

TEST(Launchers, DoNotCountServersUnasked) {
  const std::string mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 ";
  EXPECT_EQ(layout(Role::server, mpi), "?/?+?");
  EXPECT_EQ(layout(Role::server, mpi + "servers=2"), "?/?+2");
  EXPECT_EQ(layout(Role::server, mpi + "servers=4"), "3/?+4");
  EXPECT_EQ(layout(Role::scheduler, mpi), "?/?+?");
}

TEST(Launchers, BytePsCountsHosts) {
  const std::string job = "DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=3 RANK=0 WORLD_SIZE=9 ";
  EXPECT_EQ(layout(Role::worker, job + "DMLC_WORKER_ID=1 BYTEPS_LOCAL_SIZE=4 BYTEPS_LOCAL_RANK=2"),
            "6/8+3");
  EXPECT_EQ(layout(Role::worker, job), "?/2+3");
  EXPECT_EQ(layout(Role::server, job + "DMLC_WORKER_ID=1"), "?/?+3");
  EXPECT_EQ(layout(Role::scheduler, job), "?/?+3");
}

TEST(Launchers, StepMeshGroupsAreTeams) {
  const std::string job =
      "DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=3 DMLC_NODE_RANK=1 DMLC_GROUP_SIZE=8 STEPMESH_GPU=2 "
      "DMLC_RANK_OFFSET=4 DMLC_PS_ROOT_URI=a DMLC_PS_ROOT_PORT=1 ";
  EXPECT_EQ(layout(Role::worker, job), "1/2+3");
  EXPECT_EQ(layout(Role::server, job), "1/2+3");
  const Settings settings = resolve(Role::server, job + "DMLC_INTERFACE=ib0");
  EXPECT_EQ(std::tie(settings.team, settings.teams, settings.interface),
            std::make_tuple("6", 8, "ib0"));
  EXPECT_EQ(resolve(Role::server, job + "DMLC_INTERFACE=auto").interface, "");
}

TEST(Launchers, WorkerZeroHostsTheSchedulerBesideTorch) {
  const std::string job = "WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 ";
  EXPECT_EQ(resolve(Role::worker, job + "RANK=1").scheduler, "node1:19500");
  EXPECT_EQ(resolve(Role::server, job + "RANK=0").scheduler, "node1:19500");
  EXPECT_TRUE(resolve(Role::worker, job + "RANK=0").host_scheduler);
  EXPECT_TRUE(resolve(Role::worker, job + "RANK=0 scheduler=a:0 host_scheduler=1").host_scheduler);
  for (const char* words :
       {"RANK=1", "RANK=1 host_scheduler=1", "RANK=0 host_scheduler=0", "RANK=0 scheduler=a:1"}) {
    EXPECT_FALSE(resolve(Role::worker, job + words).host_scheduler) << words;
  }
  EXPECT_FALSE(resolve(Role::server, job + "RANK=0").host_scheduler);
}

TEST(Launchers, NodeHostComesBeforeANamedInterface) {
  const std::string job = "scheduler=a:1 DMLC_NODE_HOST=10.0.0.2 DMLC_INTERFACE=";
  EXPECT_EQ(resolve(Role::server, job + "ib0").interface, "10.0.0.2");
  EXPECT_EQ(resolve(Role::server, job + "AUTO").interface, "");
  EXPECT_EQ(resolve(Role::scheduler, job + "ib0").interface, "");
  EXPECT_EQ(resolve(Role::server, job + "ib0 DMLC_NODE_HOST=node2").interface, "ib0");
}

TEST(Launchers, AStepMeetsOnItsFirstHost) {
  const std::string step = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 ";
  const std::map<std::string, std::string> first_hosts{{"gpu-a,gpu-b", "gpu-a"},
                                                       {"gpu-[007-010,12],login", "gpu-007"},
                                                       {"r[1,3]-n[08-09]-ib", "r1-n08-ib"},
                                                       {"alone", "localhost"}};
  for (const auto& [hosts, first] : first_hosts) {
    EXPECT_EQ(resolve(Role::worker, fmt::format("{}SLURM_STEP_NODELIST={}", step, hosts)).scheduler,
              first + ":10709");
  }
  const std::string job = step + "SLURM_STEP_NODELIST=n[1-2] ";
  const Settings first = resolve(Role::worker, job);
  const Settings second = resolve(Role::worker, job + "SLURM_PROCID=1");
  const Settings later = resolve(Role::worker, job + "SLURM_STEP_ID=3");
  EXPECT_TRUE(first.host_scheduler);
  EXPECT_FALSE(second.host_scheduler);
  EXPECT_EQ(std::tie(first.scheduler, first.job_name), std::tie(second.scheduler, second.job_name));
  EXPECT_NE(first.scheduler, later.scheduler);
  EXPECT_NE(first.job_name, later.job_name);
  EXPECT_EQ(first.token, "");
  EXPECT_EQ(resolve(Role::worker, job + "token=mine").token, "mine");
  EXPECT_EQ(resolve(Role::worker, job + "MASTER_ADDR=b").scheduler, "b:19500");
}

TEST(Launchers, TheFirstProcessRunsTheSchedulerOfMixedRoles) {
  const std::string job =
      "SLURM_PROCID=0 SLURM_STEP_NODELIST=n1 PMIX_NAMESPACE=x OMPI_COMM_WORLD_SIZE=3 workers=2 "
      "servers=1 OMPI_COMM_WORLD_RANK=";
  const Settings first = resolve(Role::worker, job + "0");
  const Settings second = resolve(Role::worker, job + "1");
  EXPECT_EQ(std::tie(first.scheduler, first.host_scheduler, first.rank),
            std::make_tuple(posted_through_mpirun, true, 0));
  EXPECT_EQ(std::tie(second.host_scheduler, second.rank), std::make_tuple(false, std::nullopt));
  EXPECT_EQ(resolve(Role::server, job + "2").scheduler, posted_through_mpirun);
  EXPECT_THAT(error(Role::server, job + "0"), HasSubstr("list the workers first"));
  EXPECT_THAT(error(Role::scheduler, job + "0"), HasSubstr("needs an address"));
}

TEST(OptionTable, StatesTheDefaultsOfSettings) {
  const auto fields = [](const Settings& s) {
    return std::tie(s.host_scheduler, s.teams, s.transport, s.join_timeout, s.peer_timeout,
                    s.timeout, s.cancel_timeout, s.spin, s.prefetch, s.memory_limit, s.trace,
                    s.log_level);
  };
  for (const OptionInfo& option : option_table()) {
    const std::string words =
        fmt::format("scheduler=a:1 {}={} scheduler=a:1", option.name, option.default_value);
    EXPECT_TRUE(fields(resolve(Role::worker, words)) == fields(Settings())) << option.name;
  }
}

}  // namespace
}  // namespace pushmesh
