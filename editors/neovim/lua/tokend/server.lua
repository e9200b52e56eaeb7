-- `tokend lsp` as a job, started on first use. It is no client of vim.lsp, so it fires no LspAttach and takes no part
-- in the user's completion, code actions or :LspRestart.

local M = {}

M.OPTIONS = { "max_tokens", "max_lines", "lines_before", "lines_after", "recent_files" } -- the server has the defaults

local CHECKOUT = vim.fn.fnamemodify(vim.fn.resolve(debug.getinfo(1, "S").source:sub(2)), ":p:h:h:h:h:h")

local config
local job -- { channel, sent, requests, backlog, progress, shown, last_words }, while the server runs
local failure -- why it ended. It stays ended, or each keystroke would try again and fail again

function M.report(message)
  vim.notify("tokend: " .. message:gsub("^tokend: ", ""), vim.log.levels.WARN)
end

local function is_language_server(cmd)
  for _, word in ipairs(cmd) do
    if word == "lsp" or word == "serve" or word == "connect" then
      return word == "lsp"
    end
  end
end

-- Any other `cmd` is a daemon, which the nearest tokend's language server runs just as it is given.
function M.command()
  local cmd = config and config.cmd
  if not cmd or is_language_server(cmd) then
    return cmd
  end
  local programs = vim.tbl_filter(function(program)
    return vim.fn.fnamemodify(program, ":t") == "tokend" and vim.fn.executable(program) == 1
  end, { cmd[1], "tokend", CHECKOUT .. "/bin/tokend" })
  return vim.list_extend({ programs[1] or "tokend", "lsp", "--daemon" }, cmd)
end

local function write(running, message)
  message.jsonrpc = "2.0"
  local body = vim.json.encode(message)
  -- If this fails the server has just ended, which on_exit is about to report.
  pcall(vim.fn.chansend, running.channel, ("Content-Length: %d\r\n\r\n%s"):format(#body, body))
end

local function send(running, message)
  if running.backlog then
    table.insert(running.backlog, message)
  else
    write(running, message)
  end
end

local function message_reader(on_message)
  local pending = ""
  return function(_, items)
    pending = pending .. table.concat(items, "\n")
    while true do
      local _, head, length = pending:find("Content%-Length: (%d+).-\r\n\r\n")
      if not head or #pending < head + length then
        return
      end
      local body = pending:sub(head + 1, head + length)
      pending = pending:sub(head + length + 1)
      on_message(vim.json.decode(body, { luanil = { object = true } }))
    end
  end
end

local function announce_status()
  vim.cmd("silent doautocmd <nomodeline> User TokendStatus")
end

local notifications = {
  ["window/showMessage"] = function(running, params)
    running.shown = params.message
    M.report(params.message)
  end,
  ["$/progress"] = function(running, params)
    local known = running.progress[params.token] or {}
    running.progress[params.token] = params.value.kind ~= "end" and vim.tbl_extend("force", known, params.value) or nil
    announce_status()
  end,
  ["tokend/partial"] = function(running, params)
    local request = running.requests[params.token]
    if request and request.on_partial then
      request.on_partial(params.text)
    end
  end,
}

local function dispatch(running, message)
  if not message.method then
    local request = running.requests[message.id]
    running.requests[message.id] = nil
    if request then -- a daemon that cannot start is both shown and given as the error
      local complaint = message.error and message.error.message
      request.on_end(message.result, complaint and running.shown ~= "tokend: " .. complaint and complaint or nil)
    end
  elseif message.id then -- the one request that our capabilities allow: to make a token for progress
    write(running, { id = message.id, result = vim.NIL })
  elseif notifications[message.method] and running == job then
    notifications[message.method](running, message.params)
  end
end

local function give_up(cause)
  failure = cause .. " (:TokendRestart tries again)"
  M.report(failure)
end

local function initialize(running)
  local function on_end(_, complaint)
    if complaint then
      M.restart()
      return give_up(complaint)
    end
    write(running, { method = "initialized", params = vim.empty_dict() })
    for _, message in ipairs(running.backlog) do
      write(running, message)
    end
    running.backlog = nil
  end
  running.requests[0] = { on_end = on_end }
  local options = { completion_items = false }
  for _, name in ipairs(M.OPTIONS) do
    options[name] = config[name]
  end
  write(running, {
    id = 0,
    method = "initialize",
    params = {
      processId = vim.NIL, -- it may run on another host, and ends with its stdin in any case
      rootUri = vim.uri_from_fname(vim.fn.getcwd()),
      capabilities = { window = { workDoneProgress = true } },
      initializationOptions = options,
    },
  })
end

local function start()
  local command = M.command()
  for _, program in ipairs({ config.cmd[1], command[1] }) do
    if vim.fn.executable(program) == 0 then
      return give_up(("cannot run %s; put it on PATH, or set `cmd`"):format(program))
    end
  end
  local running = { sent = 0, requests = {}, backlog = {}, progress = {}, last_words = "" }
  running.channel = vim.fn.jobstart(command, {
    on_stdout = message_reader(function(message)
      dispatch(running, message)
    end),
    on_stderr = function(_, items)
      running.last_words = (running.last_words .. table.concat(items, "\n")):match("[^\n]*\n*$")
    end,
    on_exit = function(_, status)
      if job == running and vim.v.exiting == vim.NIL then
        local cause = vim.trim(running.last_words):gsub("^tokend: ", "")
        M.restart()
        give_up(("the server ended with status %d: %s"):format(status, cause ~= "" and cause or "it gave no cause"))
      end
    end,
  })
  job = running
  initialize(running)
end

-- Starts the server if need be. Returns a value that stands for this run of it, or nil and why there is none.
function M.start()
  if not job and not failure then
    start()
  end
  return job, failure
end

function M.is_running()
  return job ~= nil
end

function M.notify(method, params)
  if job then
    send(job, { method = method, params = params })
  end
end

-- Call it after `start`. `on_end` gets the result, or nil and a complaint if the user has yet to be told.
-- `on_partial` gets the text so far. Returns a function that cancels the request.
function M.request(method, params, on_end, on_partial)
  local running, id = job, job.sent + 1
  running.sent, running.shown = id, nil
  running.requests[id] = { on_end = on_end, on_partial = on_partial }
  params.token = on_partial and id
  send(running, { id = id, method = method, params = params })
  return function()
    if running.requests[id] then
      running.requests[id] = nil
      send(running, { method = "$/cancelRequest", params = { id = id } })
      on_end()
    end
  end
end

-- What the server is busy with, such as a download; nil if nothing.
function M.progress()
  local _, work = next(job and job.progress or {})
  if work then
    local parts = { work.title, work.message or "", work.percentage and ("%d%%"):format(work.percentage) or "" }
    return vim.trim((table.concat(parts, " "):gsub("%s+", " ")))
  end
end

function M.restart()
  local old = job
  job, failure = nil, nil
  if old then
    vim.fn.jobstop(old.channel)
    local requests = old.requests
    old.requests, requests[0] = {}, nil
    for _, request in pairs(requests) do
      request.on_end()
    end
    announce_status()
  end
end

function M.configure(options)
  config = options
  M.restart()
end

return M
