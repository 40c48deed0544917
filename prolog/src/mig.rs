//! Brings the node's GPUs to the partition count that an admin chose.

pub fn restore_once(
    _config: &host::config::Config,
    _node: &str,
) -> Result<std::process::ExitCode, crate::HookError> {
    Err(crate::HookError::Incomplete("not built".to_owned()))
}
