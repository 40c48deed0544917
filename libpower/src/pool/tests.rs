use super::*;
use crate::policy::Policy;

fn site() -> Pools {
    let account_tree = [("science", "root"), ("bio", "science"), ("arts", "root")]
        .map(|(child, parent)| (child.to_owned(), parent.to_owned()));
    let mut pools = Pools {
        account_tree: account_tree.into(),
        ..Pools::default()
    };
    change(
        &mut pools,
        PoolChange::Create {
            pool: "lab".into(),
            settings: PoolUpdate::default(),
        },
    )
    .unwrap();
    pools
}

fn change(pools: &mut Pools, change: PoolChange) -> Result<String, String> {
    pools
        .change(change, &Policy::default())
        .map_err(|error| error.0)
}

fn bind(
    pools: &mut Pools,
    how: BindingChange,
    accounts: &[&str],
    confirmed: bool,
) -> Result<String, String> {
    let accounts = accounts
        .iter()
        .map(|account| (*account).to_owned())
        .collect();
    change(
        pools,
        PoolChange::Bind {
            pool: "lab".into(),
            change: how,
            accounts,
            confirmed,
        },
    )
}

fn set_default(pools: &mut Pools, account: &str) -> Result<String, String> {
    change(
        pools,
        PoolChange::SetDefaults {
            account: account.into(),
            compute: Edit::Set("lab".into()),
            aux: Edit::Keep,
        },
    )
}

fn place(
    pools: &Pools,
    account: &str,
    named: Option<&str>,
    has_gpus: bool,
) -> Result<String, String> {
    let job = Job {
        account: Some(account.into()),
        pool: named.map(str::to_owned),
        ..Job::default()
    };
    pools
        .place(&job, &Request::NONE, &[], has_gpus)
        .map(|(name, _)| name.to_owned())
        .map_err(|error| error.0)
}

#[test]
fn a_binding_admits_its_accounts_and_their_sub_accounts() {
    let mut pools = site();
    assert_eq!(place(&pools, "arts", Some("lab"), true).unwrap(), "lab");
    bind(&mut pools, BindingChange::Add, &["Science"], false).unwrap();
    assert_eq!(place(&pools, "bio", Some("lab"), true).unwrap(), "lab");
    assert_eq!(
        place(&pools, "arts", Some("lab"), true).unwrap_err(),
        "pool lab is bound to other accounts; account 'arts' may use: default"
    );
}

#[test]
fn defaults_are_inherited_and_serve_only_their_kind_of_job() {
    let mut pools = site();
    set_default(&mut pools, "science").unwrap();
    assert_eq!(place(&pools, "bio", None, true).unwrap(), "lab");
    assert_eq!(place(&pools, "bio", None, false).unwrap(), "default");
    assert_eq!(
        place(&pools, "bio", Some("default"), true).unwrap(),
        "default"
    );
}

#[test]
fn no_change_orphans_a_default() {
    let mut pools = site();
    set_default(&mut pools, "bio").unwrap();
    let before = pools.clone();
    assert!(bind(&mut pools, BindingChange::Add, &["arts"], false).is_err());
    assert!(change(&mut pools, PoolChange::Delete { pool: "lab".into() }).is_err());
    assert_eq!(pools, before);
    bind(&mut pools, BindingChange::Add, &["science"], false).unwrap();
    assert!(bind(&mut pools, BindingChange::Replace, &["arts"], true).is_err());
    assert!(set_default(&mut pools, "arts").is_err());
}

#[test]
fn the_last_binding_goes_only_with_confirmation() {
    let mut pools = site();
    for _ in 0..2 {
        bind(&mut pools, BindingChange::Add, &["arts"], false).unwrap();
    }
    assert!(bind(&mut pools, BindingChange::Remove, &["bio"], true).is_err());
    assert!(
        bind(&mut pools, BindingChange::Remove, &["arts"], false)
            .unwrap_err()
            .contains("--yes")
    );
    assert!(
        bind(&mut pools, BindingChange::Replace, &[], false)
            .unwrap_err()
            .contains("--yes")
    );
    assert_eq!(
        bind(&mut pools, BindingChange::Remove, &["arts"], true).unwrap(),
        "opened pool lab to everyone"
    );
}

#[test]
fn a_loop_among_accounts_ends() {
    let mut pools = site();
    pools.account_tree.insert("root".into(), "bio".into());
    bind(&mut pools, BindingChange::Add, &["arts"], false).unwrap();
    assert!(place(&pools, "bio", Some("lab"), true).is_err());
}
