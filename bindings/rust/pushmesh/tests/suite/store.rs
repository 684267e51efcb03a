use pushmesh::store::{Consistency, Declaration, Field, Initializer, Update, Whole};
use pushmesh::{Dtype, ErrorKind, LocalJob, Tensor};

use crate::support::{block_on, config, fails, job, refused};

#[test]
fn a_declaration_comes_back_as_it_was_made() {
    let mut sgd = Declaration::keyed(3, Update::Sgd);
    (sgd.dtype, sgd.seed, sgd.consistency) = (Dtype::FLOAT64, u64::MAX, Consistency::Bounded(4));
    (sgd.learning_rate, sgd.momentum, sgd.nesterov) = (0.1, 0.2, true);
    sgd.initializer = Initializer::Uniform { mean: 0.3, scale: 0.4 };
    let mut adagrad = Declaration::keyed(1, Update::Adagrad);
    (adagrad.learning_rate_decay, adagrad.initial_accumulator, adagrad.maximize) = (0.1, 0.2, true);
    adagrad.initializer = Initializer::Normal { mean: 0.3, scale: 0.4 };
    adagrad.seed = 0;
    let mut adam = Declaration::dense(5, Update::Adam);
    assert_eq!((adam.betas, adam.epsilon), ((0.9, 0.999), 1e-8));
    (adam.betas, adam.weight_decay, adam.epsilon) = ((0.1, 0.2), 0.3, 0.4);
    (adam.amsgrad, adam.decoupled_weight_decay) = (true, true);
    (adam.consistency, adam.mean) = (Consistency::Sync, true);
    // Numbers that a rule has no use for are not kept.
    (sgd.betas, sgd.epsilon, adagrad.betas) = ((0.0, 0.0), 0.0, (0.0, 0.0));

    let job = job(2, 1);
    for (name, declaration) in [("sgd", sgd), ("adagrad", adagrad), ("adam", adam)] {
        job.workers[0].declare_table(name, &declaration).run().unwrap();
        assert_eq!(job.workers[1].open_table(name).run().unwrap().declaration(), declaration);
    }
    let otherwise = Declaration::keyed(4, Update::Sgd);
    fails(block_on(job.workers[1].declare_table("sgd", &otherwise)), ErrorKind::Mismatch, "4");
    refused(job.workers[1].open_table("a\0b").run(), "NUL");
}

#[test]
fn the_default_seed_follows_from_the_name() {
    let job = job(1, 1);
    let declared = |name, it: &Declaration| {
        job.workers[0].declare_table(name, it).run().unwrap().declaration()
    };
    let mut normal = Declaration::keyed(1, Update::Add);
    normal.initializer = Initializer::Normal { mean: 0.0, scale: 1.0 };
    let first = declared("first", &normal);
    assert_ne!(first.seed, declared("second", &normal).seed);
    assert_eq!(first, declared("copy", &first));
    assert_eq!(declared("stated", normal.state(Field::Seed)).seed, Declaration::SEED_FROM_NAME);
}

#[test]
fn a_restore_fills_in_what_a_declaration_omits() -> pushmesh::Result<()> {
    let folder = format!("{}/snapshots-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let job = LocalJob::open_with(1, 2, &config().with("snapshot_dir", &folder)?)?;
    let worker = &job.workers[0];
    let mut plain = Declaration::keyed(1, Update::Sgd);
    let mut saved = plain.clone();
    (saved.weight_decay, saved.maximize, saved.consistency) = (0.5, true, Consistency::Bounded(2));
    let old = worker.declare_table("omits", &saved).run()?;
    old.set_learning_rate(3.0)?;
    worker.declare_table("states", &saved).run()?;
    worker.save_tables("start").run()?;
    worker.drop_table("omits").run()?;
    block_on(worker.drop_table("states")).unwrap();
    refused(old.stats().run(), "dropped");

    let omits = worker.declare_table("omits", &plain).run()?;
    plain.state(Field::WeightDecay).state(Field::Maximize).consistency = Consistency::Bounded(0);
    let states = worker.declare_table("states", &plain).run()?;
    assert_eq!(omits.learning_rate(), 1e-3);
    worker.restore_tables("start").run()?;
    std::fs::remove_dir_all(folder).unwrap();
    assert_eq!(omits.learning_rate(), 3.0);
    let settings = |it: Declaration| (it.weight_decay, it.maximize, it.consistency);
    assert_eq!(settings(omits.declaration()), settings(saved));
    assert_eq!(settings(states.declaration()), settings(plain));
    Ok(())
}

#[test]
fn a_task_trains_a_table_that_outlives_its_worker() {
    let job = job(1, 2);
    let worker = &job.workers[0];
    let rows = |values: [f32; 4]| Tensor::new(values, [2, 2]);
    let table = block_on(async {
        let table = worker.declare_table("t", &Declaration::keyed(2, Update::Add)).await?.output;
        table.assign([1i64, 2], rows([1.0, 2.0, 3.0, 4.0])).await?;
        let done = table.push_pull([1i64, 1], rows([10.0; 4]), [2i64, 1], rows([0.0; 4])).await?;
        assert_eq!(done.buffers.3.data, [3.0, 4.0, 21.0, 22.0]);
        let stats = table.stats().await?.output;
        assert_eq!((stats.rows, stats.step, stats.server_rows.len()), (2, 1, 2));
        Ok::<_, pushmesh::Error>(table)
    });
    let table = table.unwrap();
    refused(table.pull(Whole, [0.0f32; 2]).run(), "");
    drop(job);
    fails(table.pull([1i64, 2], rows([0.0; 4])).run(), ErrorKind::Closed, "");
    assert_eq!(table.declaration().width, 2);
}
