//! Reading a file that people wrote, within a limit on its size.
