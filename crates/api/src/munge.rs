//! libmunge, loaded at run time so that building needs none of its files.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::mpsc;
use std::time::Duration;

use libloading::Library;

const LIBRARY: &str = "libmunge.so.2";
const OPTION_TTL: c_int = 4;
const OPTION_ENCODE_TIME: c_int = 6;
const OPTION_DECODE_TIME: c_int = 7;
const OPTION_SOCKET: c_int = 8;
const OPTION_UID_RESTRICTION: c_int = 9;
/// Enough to carry the largest reply.
const REPLY_LIFE_S: c_int = 30;
const SUCCESS: c_int = 0;
const SOCKET_ERROR: c_int = 6;

#[derive(Debug, thiserror::Error)]
pub enum MungeError {
    #[error("cannot load {LIBRARY}: {0}; install MUNGE")]
    Library(#[from] libloading::Error),
    #[error("cannot reach munged: {0}; check that it runs, and munge.socket in gpupower.toml")]
    Unreachable(String),
    #[error("MUNGE refused the credential: {0}")]
    Refused(String),
}

impl MungeError {
    pub fn hung(limit: Duration) -> MungeError {
        MungeError::Unreachable(format!("no answer within {:.1} s", limit.as_secs_f32()))
    }
}

type MungeContext = *mut c_void;

#[derive(Clone)]
pub struct Munge {
    socket: Option<CString>,
    create: unsafe extern "C" fn() -> MungeContext,
    destroy: unsafe extern "C" fn(MungeContext),
    set: unsafe extern "C" fn(MungeContext, c_int, ...) -> c_int,
    get: unsafe extern "C" fn(MungeContext, c_int, ...) -> c_int,
    describe: unsafe extern "C" fn(MungeContext) -> *const c_char,
    encode: unsafe extern "C" fn(*mut *mut c_char, MungeContext, *const c_void, c_int) -> c_int,
    decode: unsafe extern "C" fn(
        *const c_char,
        MungeContext,
        *mut *mut c_void,
        *mut c_int,
        *mut libc::uid_t,
        *mut libc::gid_t,
    ) -> c_int,
}

/// What a credential vouches for.
pub struct Decoded {
    pub sender: Sender,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Sender {
    pub uid: u32,
    /// How far the sender's clock may be from this machine's.
    clock_gap_s: u16,
}

impl Munge {
    pub fn load(socket: Option<&Path>) -> Result<Munge, MungeError> {
        let socket = socket
            .map(|path| CString::new(path.as_os_str().as_bytes()))
            .transpose();
        let socket = socket.map_err(|error| MungeError::Unreachable(error.to_string()))?;
        // SAFETY: libmunge has no initialisers with requirements, and each field's type is its function's in munge.h.
        unsafe {
            // It stays loaded, so the functions stay valid and a hook does not pay for unloading.
            let library = ManuallyDrop::new(Library::new(LIBRARY)?);
            Ok(Munge {
                socket,
                create: *library.get(b"munge_ctx_create\0")?,
                destroy: *library.get(b"munge_ctx_destroy\0")?,
                set: *library.get(b"munge_ctx_set\0")?,
                get: *library.get(b"munge_ctx_get\0")?,
                describe: *library.get(b"munge_ctx_strerror\0")?,
                encode: *library.get(b"munge_encode\0")?,
                decode: *library.get(b"munge_decode\0")?,
            })
        }
    }

    /// Runs one call in a context of its own, since a context cannot be shared between threads.
    fn in_context(&self, call: impl FnOnce(MungeContext) -> c_int) -> Result<(), MungeError> {
        // SAFETY: munge_ctx_create takes no arguments.
        let context = NonNull::new(unsafe { (self.create)() })
            .ok_or_else(|| MungeError::Unreachable("out of memory".into()))?
            .as_ptr();
        // SAFETY: the context is live, and this option takes one C string, which libmunge copies.
        let code = self.socket.as_ref().map_or(SUCCESS, |socket| unsafe {
            (self.set)(context, OPTION_SOCKET, socket.as_ptr())
        });
        let code = if code == SUCCESS { call(context) } else { code };
        // SAFETY: the message is null or a C string that lives as long as the context, which is not used afterwards.
        let message = unsafe {
            let text = (self.describe)(context);
            let mut message = String::new();
            if !text.is_null() {
                message = CStr::from_ptr(text).to_string_lossy().into_owned();
            }
            (self.destroy)(context);
            message
        };
        match code {
            SUCCESS => Ok(()),
            SOCKET_ERROR => Err(MungeError::Unreachable(message)),
            _ => Err(MungeError::Refused(message)),
        }
    }

    /// Gives up on a munged that hangs. libmunge by itself keeps trying for ten seconds or more.
    pub fn within<T: Send + 'static>(
        &self,
        limit: Duration,
        call: impl FnOnce(&Munge) -> Result<T, MungeError> + Send + 'static,
    ) -> Result<T, MungeError> {
        let (sender, receiver) = mpsc::channel();
        let munge = self.clone();
        // Nobody listens once the time is up.
        let thread = std::thread::Builder::new().spawn(move || drop(sender.send(call(&munge))));
        thread.map_err(|error| MungeError::Unreachable(error.to_string()))?;
        receiver
            .recv_timeout(limit)
            .map_err(|_| MungeError::hung(limit))?
    }

    pub fn encode(&self, payload: &[u8; 32]) -> Result<String, MungeError> {
        self.encode_with(payload, |_| SUCCESS)
    }

    /// Makes a credential that only this sender can decode, and only for a moment. Any other would let
    /// a user pass for the server's account at another service with the same key.
    pub fn encode_reply(&self, payload: &[u8; 32], to: Sender) -> Result<String, MungeError> {
        // munged also refuses a credential whose lifetime is less than the gap between the clocks.
        let life_s = REPLY_LIFE_S + c_int::from(to.clock_gap_s);
        // SAFETY: the context is live, and these options take a uid_t and an int.
        self.encode_with(payload, |context| unsafe {
            match (self.set)(context, OPTION_UID_RESTRICTION, to.uid as libc::uid_t) {
                SUCCESS => (self.set)(context, OPTION_TTL, life_s),
                failure => failure,
            }
        })
    }

    fn encode_with(
        &self,
        payload: &[u8; 32],
        set_options: impl FnOnce(MungeContext) -> c_int,
    ) -> Result<String, MungeError> {
        let mut credential = null_mut();
        let (bytes, length) = (payload.as_ptr().cast(), payload.len() as c_int);
        // SAFETY: the context is live, and the length is the payload's own.
        self.in_context(|context| unsafe {
            match set_options(context) {
                SUCCESS => (self.encode)(&mut credential, context, bytes, length),
                failure => failure,
            }
        })?;
        // SAFETY: on success `credential` is a C string from malloc, which is ours to free.
        unsafe {
            let text = CStr::from_ptr(credential).to_string_lossy().into_owned();
            libc::free(credential.cast());
            Ok(text)
        }
    }

    /// munged refuses a credential that is forged, expired, or that it has decoded before.
    pub fn decode(&self, credential: &str) -> Result<Decoded, MungeError> {
        let credential =
            CString::new(credential).map_err(|error| MungeError::Refused(error.to_string()))?;
        let (mut buffer, mut length, mut uid, mut gid) = (null_mut(), 0, u32::MAX, u32::MAX);
        let text = credential.as_ptr();
        let (mut encoded, mut decoded): (libc::time_t, libc::time_t) = (0, 0);
        // SAFETY: the context is live, every pointer is valid for its call, and both options fill a time_t.
        let result = self.in_context(|context| unsafe {
            let code = (self.decode)(text, context, &mut buffer, &mut length, &mut uid, &mut gid);
            // Any further call would clear the message of a failure.
            if code == SUCCESS {
                (self.get)(context, OPTION_ENCODE_TIME, &raw mut encoded);
                (self.get)(context, OPTION_DECODE_TIME, &raw mut decoded);
            }
            code
        });
        let mut payload = Vec::new();
        if !buffer.is_null() {
            let length = usize::try_from(length).unwrap_or(0);
            // SAFETY: a buffer that is not null has `length` bytes from malloc, also after some errors, and is ours to free.
            unsafe {
                payload.extend_from_slice(std::slice::from_raw_parts(buffer.cast(), length));
                libc::free(buffer);
            }
        }
        let clock_gap_s = u16::try_from(encoded.abs_diff(decoded)).unwrap_or(u16::MAX);
        let sender = Sender { uid, clock_gap_s };
        result.map(|()| Decoded { sender, payload })
    }
}
