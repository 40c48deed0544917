//! Why a node's GPUs cannot be assigned or partitioned.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "the node is down: it is powered off or was forgotten. Power it on, and start \
         `gpupower-hook agent` on it"
    )]
    PoweredDown,
    #[error(
        "the node is down, or its agent is not running. Check that it is up, and start \
         `gpupower-hook agent` on it"
    )]
    Silent,
    #[error(
        "the node is down in Slurm ({0}). Check that slurmd runs there, and resume the node with \
         `scontrol update State=RESUME`"
    )]
    DownInSlurm(String),
    #[error(
        "no GPUs were found{}. Install the NVIDIA driver and check that `nvidia-smi` lists them; \
         `gpupower-hook probe` on the node shows what NVML sees",
        .0.as_ref().map(|why| format!(" ({why})")).unwrap_or_default()
    )]
    NoGpus(Option<String>),
    #[error(
        "unsupported model: {0} does not support MIG partitions, or its driver is too old. Use \
         it as a whole GPU, or choose a node with a model such as the A100, H100 or B200"
    )]
    NoMig(String),
    #[error(
        "unsupported model: the power limit of {0} cannot be set. Choose a node with data center \
         GPUs, or check the driver with `gpupower-hook probe`"
    )]
    NoLimit(String),
}
