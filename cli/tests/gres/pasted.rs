//! Evidence gives the same findings however it was mangled on its way.

use super::Site;

const SITE: &str = "-- slurm.conf
GresTypes=gpu
NodeName=tray[1-4] Sockets=2 CoresPerSocket=32 Gres=gpu:h200:2
-- gres.conf
AutoDetect=nvml
-- scontrol
NodeName=tray1 Arch=aarch64 CoresPerSocket=32
   CPUAlloc=0 CPUEfctv=64 CPUTot=64 CPULoad=0.01
   Gres=gpu:h200:2(S:0-1)
   GresUsed=gpu:h200:1(IDX:1)
   NodeAddr=tray1.compute.example.org NodeHostName=tray1 Port=6818 Version=24.11.5
   State=IDLE+DRAIN+INVALID_REG ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A
   Reason=gres/gpu count reported lower than configured (1 < 2) [slurm@2026-03-01T10:00:00]
-- tray2.slurmd
slurmd: gpu/nvml: _get_system_gpu_list_nvml: 2 GPU system device(s) detected
slurmd: Gres Name=gpu Type=h200 Count=1 Index=0 ID=7696487 File=/dev/nvidia0 Cores=0-31 CoreCnt=64 Links=-1,18 Flags=HAS_FILE,HAS_TYPE,ENV_NVML
slurmd: Gres Name=gpu Type=h200 Count=1 Index=1 ID=7696487 File=/dev/nvidia1 Cores=32-47 CoreCnt=64 Links=18,-1 Flags=HAS_FILE,HAS_TYPE,ENV_NVML
-- tray3.smi
GPU 0: NVIDIA H200 NVL (UUID: GPU-5b0e7c52-91aa-4f0e-b1d3-7c2f60e4a901)
GPU 1: NVIDIA GH200 144G HBM3e (UUID: GPU-5b0e7c52-91aa-4f0e-b1d3-7c2f60e4a902)
-- tray4.smi
Driver Version                            : 580.65.06
Attached GPUs                             : 1
GPU 00000009:01:00.0
    Product Name                          : NVIDIA H200 NVL
    GPU UUID                              : GPU-5b0e7c52-91aa-4f0e-b1d3-7c2f60e4a903
    Minor Number                          : 0";

fn wrap_anywhere(line: &str, width: usize) -> String {
    let rows = line.as_bytes().chunks(width).map(String::from_utf8_lossy);
    rows.collect::<Vec<_>>().join("\n")
}

fn wrap_at_blanks(line: &str, width: usize) -> String {
    match line
        .get(..width)
        .and_then(|head| head.trim_end().rfind(' '))
    {
        Some(at) if !line[..at].trim().is_empty() => format!(
            "{}\n{}",
            line[..at].trim_end(),
            wrap_at_blanks(&line[at + 1..], width)
        ),
        _ => line.to_owned(),
    }
}

#[test]
fn quoting_prompts_and_wrapping_change_nothing() {
    let site = Site::new(SITE);
    let expected = site.verdicts();
    assert_eq!(expected.len(), 6, "{expected:#?}");
    let files =
        ["scontrol", "tray2.slurmd", "tray3.smi", "tray4.smi"].map(|name| (name, site.read(name)));
    for wrap in [wrap_anywhere, wrap_at_blanks] {
        for width in 60..=100 {
            let quote = ["", "> ", ">> ", "> > "][width % 4];
            let prompt = ["$ ", "[root@tray1 ~]# ", "ops@login:~$ "][width % 3];
            for (name, text) in &files {
                let wrapped: Vec<String> = text.lines().map(|line| wrap(line, width)).collect();
                let session = format!("{prompt}show NodeName=x\n{}\n{prompt}", wrapped.join("\n"));
                let mail: String = session
                    .lines()
                    .map(|line| format!("{quote}{line}\r\n"))
                    .collect();
                site.write(name, format!("On Monday, you wrote:\r\n{mail}"));
            }
            assert_eq!(
                site.verdicts(),
                expected,
                "{}",
                files.clone().map(|(name, _)| site.read(name)).concat()
            );
        }
    }
}

#[test]
fn a_mail_s_text_is_not_joined_to_the_one_long_line() {
    let site = Site::new(SITE);
    site.write("tray2.slurmd", "slurmd: fatal: Invalid GRES record for gpu, count does not match File value\nThanks for any help\n");
    let report = String::from_utf8(site.check(&[]).stdout).unwrap();
    assert!(
        report.contains("does not match File value") && !report.contains("Thanks"),
        "{report}"
    );
}
