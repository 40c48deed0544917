//! The MIG layout to restore after a reboot.
