//! The wire types, client and authentication of gpupowerd's API.
