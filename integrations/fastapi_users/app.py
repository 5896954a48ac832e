"""SECRET_KEY=... uvicorn app:app

Sign up by POST /users, get a token by POST /sign-in, and send that as `Authorization: Bearer`.
"""

import contextlib
import hashlib
import hmac
import os
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from itsdangerous import BadSignature, URLSafeTimedSerializer
from pydantic import BaseModel, Field
from sqlalchemy import ForeignKey, LargeBinary, String, create_engine, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dbguard import Guard, GuardMiddleware

engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
tokens = URLSafeTimedSerializer(os.environ["SECRET_KEY"])


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(80), unique=True)
    tenant: Mapped[str] = mapped_column(String(80))
    salt: Mapped[bytes] = mapped_column(LargeBinary)
    hashed: Mapped[bytes] = mapped_column(LargeBinary)


class Purchase(Base):
    __tablename__ = "purchases"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    item: Mapped[str] = mapped_column(String(80))


class Account(BaseModel):
    name: str = Field(max_length=80)
    password: str = Field(max_length=200)


class SignedIn(BaseModel):
    id: int
    tenant: str


def hash_of(password: str, salt: bytes) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 600_000)


def holder_of(token: str) -> SignedIn | None:
    try:
        return SignedIn(**tokens.loads(token, max_age=3600))
    except BadSignature:
        return None


def tenant_of(request: Request) -> str | None:
    """From the signed token, so that nobody can pose as another tenant."""
    user = holder_of(request.headers.get("authorization", "").removeprefix("Bearer "))
    return user and user.tenant


async def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    if (user := holder_of(bearer.credentials)) is None:
        raise HTTPException(401)
    return user


def session():
    with Session(engine) as db:
        yield db


@contextlib.asynccontextmanager
async def lifespan(app):
    Base.metadata.create_all(engine)
    yield


Db = Annotated[Session, Depends(session)]
Me = Annotated[SignedIn, Depends(signed_in)]
guard = Guard(engine, redis=os.environ.get("REDIS_URL"), caller=tenant_of)
app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware, guard=guard)


@app.post("/users", status_code=201)
def sign_up(db: Db, account: Account):
    """The domain stands for the tenant. A real app would first confirm the address."""
    salt, tenant = os.urandom(16), account.name.rpartition("@")[2]
    hashed = hash_of(account.password, salt)
    db.add(User(name=account.name, tenant=tenant, salt=salt, hashed=hashed))
    try:
        db.commit()
    except IntegrityError:
        raise HTTPException(409) from None


@app.post("/sign-in")
@guard.protect(limit=1)
def sign_in(db: Db, account: Account):
    """It hashes while it holds a connection, so `limit` keeps a flood from taking every core."""
    user = db.scalar(select(User).where(User.name == account.name))
    hashed = hash_of(account.password, user.salt if user else bytes(16))
    if user is None or not hmac.compare_digest(hashed, user.hashed):
        raise HTTPException(401)
    return {"token": tokens.dumps({"id": user.id, "tenant": user.tenant})}


# The user is part of the key, and the tag names the entries that one user's write outdates.
@guard.cached(ttl=60, per=None, tags="user:{user_id}")
def items_of(db: Session, user_id: int) -> list[str]:
    query = select(Purchase.item).where(Purchase.user_id == user_id).order_by(Purchase.id.desc())
    return list(db.scalars(query.limit(20)))


@app.get("/purchases")
def purchases(db: Db, me: Me):
    return items_of(db, me.id)


@app.post("/purchases/{item}", status_code=201)
@guard.critical()
def buy(db: Db, me: Me, item: str):
    db.add(Purchase(user_id=me.id, item=item[:80]))
    guard.invalidate_on_commit(db, f"user:{me.id}")
    db.commit()
