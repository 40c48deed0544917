//! Why a request failed, and the HTTP status that says so.

use api::calls::ErrorReply;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use ledger::Refusal;

use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    TooOften(String),
    #[error("{0}")]
    OtherCluster(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("gpupowerd could not store the change, so it was not made; its log says why")]
    NotStored,
    #[error(
        "gpupowerd is stopping, and cannot say whether a change was made; `gpupower events` shows \
         that once it is back"
    )]
    Unconfirmed,
}

impl ApiError {
    pub fn denied(why: impl std::fmt::Display) -> ApiError {
        ApiError::Forbidden(format!("permission denied: {why}"))
    }

    pub fn status(&self) -> StatusCode {
        match self {
            ApiError::BadRequest(_) | ApiError::Store(StoreError::TooManyRows) => {
                StatusCode::BAD_REQUEST
            }
            ApiError::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            ApiError::Forbidden(_) => StatusCode::FORBIDDEN,
            ApiError::Refused(_) => StatusCode::CONFLICT,
            ApiError::OtherCluster(_) => StatusCode::MISDIRECTED_REQUEST,
            ApiError::TooOften(_) => StatusCode::TOO_MANY_REQUESTS,
            ApiError::Store(_) | ApiError::NotStored => StatusCode::SERVICE_UNAVAILABLE,
            ApiError::Unconfirmed => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn body(&self) -> Vec<u8> {
        let error = self.to_string();
        serde_json::to_vec(&ErrorReply { error }).unwrap_or_default()
    }
}

/// For the routes that are not calls. Their replies are not signed.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        json_response(self.status(), self.body())
    }
}

pub fn json_response(status: StatusCode, body: Vec<u8>) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
