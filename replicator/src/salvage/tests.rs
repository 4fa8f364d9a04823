use std::fs;

use super::*;

fn open(state: &Path, limit_bytes: u64) -> (Arc<Salvage>, Problems) {
    let problems = Problems::of_node("beta");
    let settings = SalvageSettings {
        directory: saved_directory(state),
        folders_lock: Arc::default(),
        group: "shop".into(),
        limit_bytes,
    };
    (Salvage::open(settings, &problems), problems)
}

fn put(batch: &mut Batch, name: &str, content: &[u8]) -> Result<(), Error> {
    let mut file = batch.create(Path::new(name))?;
    file.write(content)?;
    file.finish()
}

#[test]
fn a_batch_appears_at_its_commit_and_replaces_nothing_of_an_earlier_one() {
    let state = tempfile::tempdir().unwrap();
    let (salvage, _) = open(state.path(), 1 << 20);
    let mut folder = None;
    for (count, content) in [b"one", b"two"].into_iter().enumerate() {
        let mut batch = salvage.begin(Cause::Rejoin("then".into()));
        put(&mut batch, "tables/orders.csv", content).unwrap();
        assert_eq!(saved_folders(&saved_directory(state.path())).len(), count);
        folder = batch.commit().unwrap();
    }
    let tables = folder.unwrap().join("tables");
    assert_eq!(fs::read(tables.join("orders.csv")).unwrap(), b"one");
    assert_eq!(fs::read(tables.join("orders.2.csv")).unwrap(), b"two");
    assert_eq!(saved_directory(state.path()).read_dir().unwrap().count(), 1);
}

#[test]
fn batches_that_are_committed_at_once_to_one_folder_are_all_kept() {
    const THREADS: usize = 8;
    const ROUNDS: usize = 200;
    // A sync of a real disk would take the commits apart.
    let state = tempfile::tempdir_in("/dev/shm").unwrap();
    let (salvage, _) = open(state.path(), 1 << 30);
    let ready = std::sync::Barrier::new(THREADS);
    let save = |round: usize| {
        let mut batch = salvage.begin(Cause::Rejoin(round.to_string()));
        let put = put(&mut batch, "tables/orders.csv", b"rows");
        ready.wait();
        put.and_then(|()| batch.commit())
    };
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            // No thread may leave early, since the others would wait for it.
            scope.spawn(|| {
                let errors: Vec<_> = (0..ROUNDS).filter_map(|round| save(round).err()).collect();
                assert!(errors.is_empty(), "{errors:?}");
            });
        }
    });
    let folders = saved_folders(&saved_directory(state.path()));
    let count = |folder: &SavedFolder| folder.path.join("tables").read_dir().unwrap().count();
    let counts: Vec<_> = folders.iter().map(count).collect();
    assert_eq!(counts, [THREADS; ROUNDS]);
}

#[test]
fn the_limit_refuses_until_the_operator_makes_room() {
    let state = tempfile::tempdir().unwrap();
    let (salvage, problems) = open(state.path(), 1 << 20);
    let save = || {
        let mut batch = salvage.begin(Cause::Disputed);
        put(&mut batch, "files/big", &[7; 850 << 10])?;
        batch.commit()
    };
    let folder = save().unwrap().unwrap();
    assert!(matches!(save(), Err(Error::Guarded(_))));
    let codes: Vec<_> = problems.list().into_iter().map(|it| it.code).collect();
    assert_eq!(codes, ["disputed", "saved-limit"]);

    fs::remove_dir_all(folder).unwrap();
    salvage.review();
    assert_eq!(problems.list(), []);
    save().unwrap();
}

#[test]
fn nothing_is_written_through_a_saved_link() {
    let state = tempfile::tempdir().unwrap();
    let outside = tempfile::tempdir().unwrap();
    let mut batch = open(state.path(), 1 << 20).0.begin(Cause::Stray);
    let link = |path: &Path| std::os::unix::fs::symlink(outside.path(), path);
    batch.save(Path::new("files/name"), 0, link).unwrap();
    put(&mut batch, "files/name/within", b"content").unwrap();
    let files = batch.commit().unwrap().unwrap().join("files");
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    assert!(files.join("name/within").is_file() && files.join("name.2").is_symlink());
}

#[test]
fn what_format_1_has_set_aside_is_listed_with_the_rest() {
    let state = tempfile::tempdir().unwrap();
    let old = state.path().join("groups/shop/set-aside/1700000000");
    fs::create_dir_all(&old).unwrap();
    fs::write(old.join("stray"), "mine").unwrap();
    adopt_set_aside(state.path()).unwrap();
    let [folder] = &saved_folders(&saved_directory(state.path()))[..] else {
        panic!("there is not just one folder");
    };
    assert_eq!(folder.name, "2023-11-14T22.13.20.000Z-stray");
    assert_eq!(fs::read(folder.path.join("files/stray")).unwrap(), b"mine");
}
