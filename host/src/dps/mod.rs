//! What is kept on this machine about DPS.
