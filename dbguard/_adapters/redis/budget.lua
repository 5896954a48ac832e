-- The ledger of shares and notes for one database. dbguard/_core/ledger.py explains it.

local LEDGER_LASTS = 120000

local function write_notes(notes, lapses, worker, writes)
  for _, write in ipairs(writes) do
    local name, value, lasts, force, announce = unpack(write)
    local old = redis.call('HGET', notes, name)
    local owner, was = string.match(old or '', '^(%S*) (.*)')
    if not old or owner == worker or force then
      if lasts > 0 then
        redis.call('HSET', notes, name, worker .. ' ' .. value)
        redis.call('ZADD', lapses, now + math.ceil(lasts * 1000), name)
      else
        redis.call('HDEL', notes, name)
        redis.call('ZREM', lapses, name)
      end
      if announce and (old and force and was ~= value or not old == (lasts > 0)) then
        publish(worker, 'ledger', '')
      end
    end
  end
end

local function read_notes(notes, lapses, all, reads)
  local found, values, wanted = {}, {}, {}
  for _, name in ipairs(reads) do
    wanted[name] = true
  end
  local listed = redis.call('ZRANGE', lapses, 0, -1, 'WITHSCORES')
  for at = 1, #listed, 2 do
    local name = listed[at]
    if wanted[name] or (all or wanted['*']) and string.sub(name, 1, 1) ~= '~' then
      local owner, value = string.match(redis.call('HGET', notes, name) or '', '^(%S*) (.*)')
      if owner then
        found[#found + 1], values[name] = { name, value, owner, listed[at + 1] - now }, value
      end
    end
  end
  return found, values
end

local function set_row(rows, worker, held, granted)
  local was_held, was_granted = string.match(redis.call('HGET', rows, worker) or '0 0', '(%d+) (%d+)')
  if held then
    redis.call('HSET', rows, worker, held .. ' ' .. granted)
  else
    redis.call('HDEL', rows, worker)
  end
  redis.call('HINCRBY', rows, 'turns', 0)
  return redis.call('HINCRBY', rows, 'held', (held or 0) - was_held),
    redis.call('HINCRBY', rows, 'granted', (granted or 0) - was_granted)
end

local function share(database, worker, starved, shares, values)
  local held, own_granted, wanted, pooled, lasts = unpack(shares)
  local rows = of_type('hash', key('shares', database))
  local lapses = of_type('zset', key('shares', database, 'lapse'))
  local queue = of_type('zset', key('shares', database, 'queue'))
  -- `rows` has one field per worker and three totals. Any other count means a key was evicted.
  if redis.call('HLEN', rows) ~= redis.call('ZCARD', lapses) + 3 then
    redis.call('DEL', rows, lapses, queue)
  end
  redis.call('ZREM', lapses, worker)
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', lapses, 0, now)) do
    set_row(rows, gone)
    redis.call('ZREM', lapses, gone)
    redis.call('ZREM', queue, gone)
  end
  local others, granted = set_row(rows, worker)
  local grant, ahead, exactly = 0, 0, string.format('%d.%06d', clock[1], clock[2])
  if wanted > 0 then
    redis.call('ZADD', queue, 'NX', exactly, worker)
    local length = redis.call('ZCARD', queue)
    local room = pooled and (tonumber(values.room) or 1) or math.huge
    ahead = redis.call('ZRANK', queue, worker)
    local free = math.min(tonumber(values.budget) or math.huge, room) - others - held
    grant = free > ahead and math.ceil(math.min(free - ahead, wanted * length) / length) or 0
    local waited = exactly - redis.call('ZSCORE', queue, worker)
    if grant + ahead + granted + own_granted == 0 and waited > tonumber(starved) then
      grant = 1
    end
  end
  if grant > 0 or wanted == 0 then
    redis.call('ZREM', queue, worker)
  end
  if grant > 0 and grant < wanted then
    ahead = redis.call('ZCARD', queue)
    redis.call('ZADD', queue, exactly, worker)
  end
  if held + wanted > 0 then
    set_row(rows, worker, held + grant, own_granted + grant)
    redis.call('ZADD', lapses, now + math.ceil(lasts * 1000), worker)
  end
  local turns = redis.call('HINCRBY', rows, 'turns', grant)
  for _, name in ipairs({ rows, lapses, queue }) do
    redis.call('PEXPIRE', name, LEDGER_LASTS)
  end
  return grant, others, redis.call('ZCARD', lapses), redis.call('ZCARD', queue), ahead, turns
end

function operations.exchange(database, worker, starved, arguments)
  write_even_if_full()
  local shares, writes, reads = unpack(cjson.decode(arguments))
  local notes = of_type('hash', key('notes', database))
  local lapses = of_type('zset', key('notes', database, 'lapse'))
  if redis.call('HLEN', notes) ~= redis.call('ZCARD', lapses) then
    redis.call('DEL', notes, lapses)
  end
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', lapses, 0, now)) do
    redis.call('HDEL', notes, name)
    redis.call('ZREM', lapses, name)
  end
  write_notes(notes, lapses, worker, writes)
  redis.call('PEXPIRE', notes, LEDGER_LASTS)
  redis.call('PEXPIRE', lapses, LEDGER_LASTS)
  local found, values = read_notes(notes, lapses, shares, reads)
  if not shares then
    return { found }
  end
  return { found, share(database, worker, starved, shares, values) }
end
