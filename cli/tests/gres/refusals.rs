//! Options, and input that cannot be checked.

use super::Site;

const SITE: &str = "-- slurm.conf
GresTypes=gpu
NodeName=g[1-4] Gres=gpu:T4:1
-- gres.conf
NodeName=g[1-3] Name=gpu Type=t4 File=/dev/nvidia0
NodeName=g4 AutoDetect=nvml
-- other.conf
AutoDetect=nvml";

#[test]
fn options_choose_the_nodes_and_the_gres_conf() {
    let site = Site::new(SITE);
    assert_eq!(site.findings(&["-n", "g[2-4]"])[0]["nodes"], "g[2-3]");
    assert!(site.findings(&["-n", "g4"]).is_empty());
    assert!(site.findings(&["--gres-conf", "other.conf"]).is_empty());
}

#[test]
fn unusable_input_exits_2_and_names_the_cause() {
    let site = Site::new(SITE);
    for (option, cause) in [
        ("--nodes=g04", "does not define g04"),
        ("--nodes=g[1-", "never closed"),
        ("--nodes=a[1-60000]b[1-60000]", "too large"),
        ("--gres-conf=gone.conf", "gone.conf"),
        ("--gres-conf=/dev/zero", "larger than"),
        ("--slurm-version=new", "not a Slurm version"),
        ("--nvidia-smi=other.conf", "name the node"),
        ("--nvidia-smi=g1=other.conf", "nvidia-smi -L"),
        ("--slurmd-g=g1=other.conf", "slurmd -G"),
        ("--scontrol-nodes=other.conf", "scontrol -d show node"),
    ] {
        let output = site.check(&[option]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && said.contains(cause),
            "{option}: {said}"
        );
    }
}

#[test]
fn includes_that_multiply_without_a_loop_are_refused() {
    let site = Site::new("-- slurm.conf\nInclude 0.conf\n-- 40.conf");
    for level in 0..40 {
        site.write(
            &format!("{level}.conf"),
            format!("Include {}.conf\n", level + 1).repeat(2),
        );
    }
    assert_eq!(site.findings(&[])[0]["kind"], "include");
}

#[test]
fn of_many_faults_a_hundred_are_listed_and_the_rest_counted() {
    let site = Site::new("-- slurm.conf\nGresTypes=gpu\nNodeName=g1");
    let lines = (0..150).map(|n| format!("NodeName=g1 Name=gpu Count=x{n}\n"));
    site.write("gres.conf", String::from_iter(lines));
    let report = String::from_utf8(site.check(&[]).stdout).unwrap();
    assert_eq!(report.matches("\n  Fix: ").count(), 100);
    let more = site.findings(&[]).len() - 100;
    assert!(report.contains(&format!("There are {more} more.")));
}
