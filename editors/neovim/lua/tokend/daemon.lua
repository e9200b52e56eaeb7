-- The daemon as a job: starts it on first use, numbers commands and routes their events.

local M = {}

local cmd
local job -- { channel, sent, handlers, last_words }, while the daemon runs
local failure -- why it ended. It stays ended, or each keystroke would try again and fail again

function M.report(message)
  vim.notify("tokend: " .. message, vim.log.levels.WARN)
end

local function dispatch(running, line)
  local event = vim.json.decode(line, { luanil = { object = true } })
  -- An id is the number of the command's line, which is all that an unreadable command's error carries.
  local id = type(event.id) == "number" and event.id or event.line
  local handler = running.handlers[id]
  if handler then
    if event.event == "done" or event.event == "error" then
      running.handlers[id] = nil
    end
    handler(event)
  elseif event.event == "error" then
    running.last_words = event.message
  end
end

-- Neovim splits output at newlines, but the first and last items may be parts of lines.
local function line_reader(on_line)
  local partial = ""
  return function(_, items)
    items[1] = partial .. items[1]
    partial = table.remove(items)
    for _, line in ipairs(items) do
      on_line(line)
    end
  end
end

local function give_up(cause)
  failure = cause .. " (:TokendRestart tries again)"
  M.report(failure)
end

local function end_commands(running)
  for _, handler in pairs(running.handlers) do
    handler({ event = "done", finish = "cancelled" })
  end
  running.handlers = {}
end

local function start()
  if vim.fn.executable(cmd[1]) == 0 then
    return give_up(("cannot run %s; put it on PATH, or set `cmd`"):format(cmd[1]))
  end
  local running = { sent = 0, handlers = {} }
  running.channel = vim.fn.jobstart(cmd, {
    on_stdout = line_reader(function(line)
      dispatch(running, line)
    end),
    on_stderr = line_reader(function(line)
      running.last_words = line:gsub("^tokend: ", "")
    end),
    on_exit = function(_, status)
      end_commands(running)
      if job == running and vim.v.exiting == vim.NIL then
        job = nil
        give_up(("the daemon ended with status %d: %s"):format(status, running.last_words or "it gave no cause"))
      end
    end,
  })
  job = running
end

-- `handler` gets each of the command's events. Returns a function that cancels it, or nil and why it was not sent.
function M.send(command, handler)
  if not job and not failure then
    start()
  end
  if not job then
    return nil, failure
  end
  local running, id = job, job.sent + 1
  running.sent = id
  running.handlers[id] = handler or function() end
  -- If this fails the daemon has just ended, which on_exit is about to report.
  pcall(vim.fn.chansend, running.channel, vim.json.encode(vim.tbl_extend("force", command, { id = id })) .. "\n")
  return function()
    if job == running and running.handlers[id] then
      M.send({ op = "cancel", target = id })
    end
  end
end

function M.is_running()
  return job ~= nil
end

function M.restart()
  local old = job
  job, failure = nil, nil
  if old then
    vim.fn.jobstop(old.channel)
  end
end

function M.configure(command)
  cmd = command
  M.restart()
end

return M
